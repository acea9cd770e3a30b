"""Work stops, or a query goes unscored, where a model that it counts on is not to be had."""

from pathlib import Path

import pytest
from conftest import avatar
from scripted import error

import avatar_engine as ae

ASKING = "def score(query, candidates):\n    return get_scores_by_llm(candidates, query)"
QUERY = "Who wrote The Salt Road?"


def with_code(source):
    code = {"tool": "code", "summary": "Asks a model.", "source": source}
    return [{"recipe": code, "weight": 1}]


@pytest.mark.slow
def test_without_the_default_embedding_model_a_command_stops_and_names_the_way_on(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path / "no-models")}
    said = avatar("optimize", "starter", env=env, status=1).stderr
    assert "--embedding-model none" in " ".join(said.split())
    assert not Path("runs").exists()


def test_a_download_does_not_go_on_without_a_file_that_met_an_outage(model, monkeypatch):
    from avatar_engine.models.embedding import OnnxEmbedder

    def download(name, file, local_files_only=False):
        if file == "1_Pooling/config.json" and not local_files_only:
            raise OSError("the hub cannot be reached") from ConnectionError()
        if local_files_only or not (model / file).exists():
            raise FileNotFoundError(file)
        return model / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ae.AvatarError, match="cannot get 1_Pooling"):
        OnnxEmbedder("some/model")


@pytest.mark.parametrize(
    ("call", "option"),
    [
        ("get_scores_by_llm(candidates, query)", "--model"),
        ("rerank(query, candidates)", "--reranker"),
        ("compute_query_node_similarity(query, candidates)", "--embedding-model"),
    ],
)
def test_code_is_not_run_without_the_model_that_it_calls(learned, call, option):
    source = f"def score(query, candidates):\n    return {call}"
    with pytest.raises(ae.InputError, match=f"needs {option}"):
        ae.load_actor(learned, program=with_code(source)).ask(QUERY)


def test_code_may_have_a_function_of_its_own_by_a_tools_name(learned):
    source = "def rerank(): return {'dunmere': 1}\ndef score(query, candidates): return rerank()"
    assert ae.load_actor(learned, program=with_code(source)).ask(QUERY).ids[0] == "dunmere"


def test_a_query_that_a_signals_model_refuses_gets_no_answer(learned, serve):
    server = serve(lambda asked: error(400) if "Salt Road?" in asked.text else '{"1": 1}')
    actor = ae.load_actor(
        learned, program=with_code(ASKING), model="openai:actor", base_url=server.url
    )
    assert [done.status for done in actor.ask_many([QUERY, "Low Tide"])] == ["refused", "ok"]
    with pytest.raises(ae.AvatarError, match="400"):
        actor.ask(QUERY)
