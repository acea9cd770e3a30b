-- TEXT [RUN]: The 20 queries that share the most rare words with this one, and their last answers.
WITH queries AS (
    SELECT query, max(trajectory_id) AS trajectory_id,
           list_distinct(regexp_extract_all(lower(query), '\p{Han}|[\pL\pM\pN]+')) AS words
    FROM trajectories WHERE $run::VARCHAR IS NULL OR run_id = $run GROUP BY query
), shared AS (
    SELECT trajectory_id, len(words) AS size,
           unnest(list_intersect(words, regexp_extract_all(lower($text), '\p{Han}|[\pL\pM\pN]+'))) AS word
    FROM queries
), rarity AS (
    SELECT word, ln(1 + (SELECT count(*) FROM queries) / count(*)) AS weight FROM shared GROUP BY word
), best AS (
    SELECT trajectory_id, round(sum(weight) / sqrt(size), 6) AS similarity
    FROM shared JOIN rarity USING (word) GROUP BY trajectory_id, size
    ORDER BY similarity DESC, trajectory_id LIMIT 20
)
SELECT trajectory_id, similarity, query, answer, score, split, run_id
FROM best JOIN trajectories USING (trajectory_id) ORDER BY similarity DESC, trajectory_id
