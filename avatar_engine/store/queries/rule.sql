-- TEXT [RUN]: The queries fixed and broken by each proposal that added a rule with this text.
WITH proposals AS (
    SELECT *, list_filter(added, lambda rule: contains(lower(rule), lower($text)))[1] AS rule
    FROM comparisons WHERE ($run::VARCHAR IS NULL OR run_id = $run) AND rule IS NOT NULL
), new AS MATERIALIZED (
    SELECT p.run_id, p.epoch, comparison_id, incumbent_id, accepted, rule, split, example_id,
           len(added) - 1 AS other_rules, query, answer, score
    FROM proposals p JOIN trajectories USING (run_id, policy_id) WHERE operation IS NULL
)
SELECT new.run_id, comparison_id, accepted, if(new.score > old.score, 'fixed', 'broke') AS change,
       new.split, new.query, old.answer AS before, new.answer AS after, other_rules, rule
FROM new JOIN trajectories old ON old.run_id = new.run_id AND old.policy_id = incumbent_id
    AND old.split = new.split AND old.example_id = new.example_id
WHERE new.score <> old.score AND old.operation IS NULL
ORDER BY new.run_id, new.epoch, comparison_id, change, new.split, new.query
