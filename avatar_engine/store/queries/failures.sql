-- [RUN]: Each tool's calls and errors, and the mean score of the trajectories that used it.
WITH called AS (
    SELECT tool, count(*) AS calls, count(error) AS errors
    FROM steps WHERE $run::VARCHAR IS NULL OR run_id = $run GROUP BY tool
), failed AS (
    SELECT tool, left(min(observation), 120) AS an_error
    FROM steps WHERE error IS NOT NULL AND ($run::VARCHAR IS NULL OR run_id = $run) GROUP BY tool
), used AS (
    SELECT tool, count(*) AS trajectories, count(*) FILTER (score < 1) AS misses, avg(score) AS score
    FROM (
        SELECT unnest(tools) AS tool, score
        FROM trajectories WHERE $run::VARCHAR IS NULL OR run_id = $run
    ) GROUP BY tool
)
FROM called JOIN used USING (tool) LEFT JOIN failed USING (tool)
ORDER BY errors DESC, misses DESC, tool
