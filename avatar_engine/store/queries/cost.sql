-- [RUN]: What each epoch's trajectories took. The totals of all roles are in the view runs.
SELECT run_id, epoch, count(*) AS trajectories, sum(tool_calls)::BIGINT AS tool_calls,
       sum(model_calls)::BIGINT AS model_calls, sum(tokens)::BIGINT AS tokens, sum(cost) AS cost,
       sum(seconds) AS seconds
FROM trajectories WHERE $run::VARCHAR IS NULL OR run_id = $run GROUP BY ALL ORDER BY run_id, epoch
