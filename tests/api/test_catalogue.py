import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sennit
from sennit.api.catalogue import Catalogue
from sennit.data.cache.versions import VERSIONS
from tests.helpers import picture, refused, write_rows


@pytest.fixture
def predictor(models, cold_cache):
    return sennit.load(models.clip)


@pytest.fixture
def rows():
    for n in range(6):
        picture(f"shop/img/{n}.png", seed=n)
    rows = [{"sku": f"00{n}", "image": f"img/{n}.png", "text": "red " * (n + 1), "similarity": n} for n in range(6)]
    write_rows("shop/items.jsonl", rows)
    return rows


def skus(results):
    return [result["sku"] for result in results]


def test_a_search_ranks_as_predict_does_and_returns_the_columns(predictor, rows):
    pairs = predictor.predict([{"image": f"shop/{row['image']}", "text": "a cat"} for row in rows])
    expected = sorted(range(6), key=lambda n: -pairs[n]["similarity"])[:4]
    for source in ("shop/items.jsonl", {"path": "shop/items.jsonl", "stream": True}):
        found = Catalogue(predictor, source).search("a cat", top=4)
        assert found == [
            rows[n]
            | {"image": str(Path(f"shop/img/{n}.png")), "input_similarity": n}
            | {"similarity": pytest.approx(pairs[n]["similarity"], abs=1e-5)}
            for n in expected
        ]


def test_a_picture_finds_itself_in_any_form_and_from_many_threads(predictor, rows):
    catalogue, queries = Catalogue(predictor, "shop/items.jsonl"), []
    for n in range(6):
        path = Path(f"shop/img/{n}.png")
        uri = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        queries += [path, str(path), path.read_bytes(), uri]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda query: catalogue.search(image=query, top=1)[0], queries))
    assert skus(found) == [row["sku"] for row in rows for _ in range(4)]
    assert [result["similarity"] for result in found] == pytest.approx([1] * 24, abs=1e-5)


def test_only_what_is_new_or_changed_is_embedded(predictor, rows, caplog):
    assert [Catalogue(predictor, "shop/items.jsonl").embedded for _ in range(2)] == [6, 0]
    picture("shop/img/new.png", seed=10)
    picture("shop/img/2.png", seed=11)
    Path("shop/img/3.png").unlink()
    write_rows("shop/items.jsonl", [{"sku": "new", "image": "img/new.png"}, *rows[:0:-1]])
    catalogue = Catalogue(predictor, "shop/items.jsonl")
    assert (len(catalogue), catalogue.embedded) == (5, 2)
    assert "1 row cannot be embedded" in caplog.text and "3.png" in caplog.text
    assert sorted(skus(catalogue.search("cat"))) == ["001", "002", "004", "005", "new"]
    (found,) = catalogue.search(image="shop/img/2.png", top=1)
    assert (found["sku"], found["similarity"]) == ("002", pytest.approx(1, abs=1e-5))


def test_kept_embeddings_belong_to_the_weights_the_preprocessing_and_the_version(predictor, rows, models, monkeypatch):
    def embedded(model):
        return Catalogue(model, "shop/img").embedded

    assert embedded(predictor) == 6
    assert embedded(sennit.load(shutil.copytree(models.clip, "moved"))) == 0
    assert embedded(sennit.load(models.clip, "data.fields.image.fit=pad")) == 6
    with torch.no_grad():
        next(predictor.network.parameters()).add_(0.01)
    assert embedded(predictor) == 6
    monkeypatch.setitem(VERSIONS, "embeddings", VERSIONS["embeddings"] + 1)
    assert embedded(predictor) == 6


def test_rows_without_pictures_are_searched_by_their_text(predictor):
    rows = [{"text": text, "price": float("nan"), "file": b"x"} for text in ("a cat", "a dog", "a cat", "")]
    catalogue = Catalogue(predictor, rows)
    rows[1]["text"] = "changed"
    assert (len(catalogue), catalogue.embedded) == (3, 2)
    (found,) = catalogue.search("a dog", top=1)
    assert found == {"similarity": pytest.approx(1, abs=1e-5), "text": "a dog", "price": None, "file": None}


def test_bad_queries_and_sources_are_refused(predictor, rows, models):
    catalogue = Catalogue(predictor, "shop/img")
    for query in ({}, {"text": " "}, {"text": 3}, {"text": "a", "image": b"x"}, {"text": "a", "top": 0}):
        refused("config-value", catalogue.search, **query)
    for image in ("none.png", b"no picture", b"", "data:image/png;base64,AAAA", 5, ["shop/img/0.png"] * 2):
        refused("query-unread", catalogue.search, image=image)
    refused("model-unfit", catalogue.search, image="shop/img/0.png", rerank=predictor)
    assert "column=" in refused("column-missing", Catalogue, predictor, [{"photo": "a.png"}]).fix
    refused("rows-failed", Catalogue, predictor, [{"image": "none.png"}])
    refused("model-unfit", Catalogue, sennit.load(models.llama), "shop/img")
    assert Catalogue(predictor, []).search("a") == []


def test_the_command_takes_a_picture_and_settings(models, rows, cli):
    Path("shop/items.csv").write_text("sku|photo\n" + "".join(f"{row['sku']}|{row['image']}\n" for row in rows))
    command = ("search", models.clip, "shop/items.csv", "data.fields.image.column=photo", "source.delimiter=|")
    status, out, _ = cli(*command, "--image", "shop/img/4.png", "--top", 1)
    assert (status, json.loads(out)["sku"], json.loads(out)["photo"]) == (0, "004", "img/4.png")
    assert [cli(*command, *query)[0] for query in ([], ["red"], ["red", "cat"])] == [2, 0, 2]
