-- [RUN]: Each tool's calls and errors, and the mean score of the trajectories that used it.
WITH used AS (
    SELECT tool, trajectory_id, count(*) AS calls, count(error) AS errors,
           min(observation) FILTER (error IS NOT NULL) AS example
    FROM steps WHERE $run::VARCHAR IS NULL OR run_id = $run GROUP BY ALL
)
SELECT tool, sum(calls)::BIGINT AS calls, sum(errors)::BIGINT AS errors, count(*) AS trajectories,
       count(*) FILTER (score < 1) AS misses, avg(score) AS score,
       left(min(example), 120) AS an_error
FROM used JOIN trajectories USING (trajectory_id)
GROUP BY tool ORDER BY errors DESC, misses DESC, tool
