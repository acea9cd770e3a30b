-- TEXT [RUN]: The queries fixed and broken by each proposal that added a rule with this text.
WITH proposals AS (
    SELECT *, list_filter(added, lambda rule: contains(lower(rule), lower($text)))[1] AS rule
    FROM comparisons WHERE ($run::VARCHAR IS NULL OR run_id = $run) AND rule IS NOT NULL
)
SELECT p.run_id, comparison_id, accepted, if(new.score > old.score, 'fixed', 'broke') AS change,
       new.split, new.query, old.answer AS before, new.answer AS after,
       len(added) - 1 AS other_rules, rule
FROM proposals p
JOIN trajectories new ON new.run_id = p.run_id AND new.policy_id = p.policy_id
JOIN trajectories old ON old.run_id = p.run_id AND old.policy_id = incumbent_id
    AND old.split = new.split AND old.example_id = new.example_id
WHERE new.score <> old.score AND new.operation IS NULL AND old.operation IS NULL
ORDER BY p.run_id, p.epoch, comparison_id, change, new.split, new.query
