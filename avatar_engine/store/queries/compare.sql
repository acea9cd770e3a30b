-- RUN OTHER_RUN: Two runs' best policies, on the queries that both answered.
WITH best AS (
    SELECT run_id, split, query, avg(score) AS score, avg(tool_calls) AS calls,
           avg(t.tokens) AS tokens
    FROM trajectories t JOIN runs r USING (run_id)
    WHERE run_id IN ($run, $other_run) AND operation IS NULL AND score IS NOT NULL
      AND (t.policy_id = r.policy_id OR split = 'live')
    GROUP BY ALL
)
SELECT split, count(*) AS queries, avg(a.score) AS first, avg(b.score) AS second,
       count(*) FILTER (b.score > a.score) AS second_better,
       count(*) FILTER (b.score < a.score) AS second_worse,
       avg(b.calls - a.calls) AS more_calls, avg(b.tokens - a.tokens) AS more_tokens
FROM best a JOIN best b USING (split, query)
WHERE a.run_id = $run AND b.run_id = $other_run GROUP BY split ORDER BY split
