-- [RUN]: How often each error pattern comes first in a trajectory, with one to look at.
SELECT coalesce(pattern, 'none') AS pattern, status, count(*) AS trajectories, avg(score) AS score,
       avg(tool_calls) AS tool_calls, max(trajectory_id) AS example
FROM trajectories WHERE $run::VARCHAR IS NULL OR run_id = $run
GROUP BY ALL ORDER BY trajectories DESC, pattern, status
