"""`/predict` and `/search`, by real requests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

import sennit
from sennit.tasks.classify import Classify
from tests.helpers import classify_config, merged, read_rows, wait_until, write_rows
from tests.interop.mmf.mmf_like import write_mmf_run
from tests.serving.servers import predicted, served, uri


def rows_of(memes, count=12):
    return [row | {"img": uri(memes / row["img"])} for row in read_rows(memes / "val.jsonl")[:count]]


def assert_alike(found, wanted):
    assert [result.keys() for result in found] == [result.keys() for result in wanted], found
    for ours, theirs in zip(found, wanted, strict=True):
        assert all(ours[key] == pytest.approx(value, abs=1e-5) for key, value in theirs.items() if key != "top")


def test_concurrent_requests_share_batches_and_get_predicts_answers(classifier, memes, monkeypatch):
    rows, sizes, gate, predict = rows_of(memes), [], threading.Event(), Classify.predict
    rows[3]["image"] = rows[3].pop("img")
    predictor = sennit.load(classifier)
    wanted = [predictor.predict([row])[0] for row in rows]

    def watched(self, model, batch, **options):
        sizes.append(len(batch.samples))
        gate.wait(30)
        return predict(self, model, batch, **options)

    monkeypatch.setattr(Classify, "predict", watched)
    with served(classifier, max_queue=12) as client, ThreadPoolExecutor(12) as pool:
        assert client.base_url.host == "127.0.0.1"
        waiting = [pool.submit(predicted, client, rows[0])]
        wait_until(lambda: sizes)
        waiting += [pool.submit(patiently, client, row) for row in rows[1:]]
        wait_until(lambda: client.post("/predict", json={"rows": []}).status_code == 503)
        assert client.get("/health").json() == {"status": "ok"}
        gate.set()
        assert_alike([future.result()[0] for future in waiting], wanted)
    assert max(sizes) > 5


def patiently(client, row):
    while (response := client.post("/predict", json={"rows": [row]})).status_code == 503:
        assert response.headers["Retry-After"] == "1"
    return response.json()["results"]


def test_a_bad_row_gets_its_own_error_and_a_failing_model_harms_no_other(classifier, memes, monkeypatch):
    first, second, third = rows_of(memes, 3)
    wanted, predict = sennit.load(classifier).predict([first, second]), Classify.predict

    def fails_on_one(self, model, batch, **options):
        if any(sample["id"] == third["id"] for sample in batch.samples):
            raise RuntimeError("a kernel failed")
        return predict(self, model, batch, **options)

    monkeypatch.setattr(Classify, "predict", fails_on_one)
    bad = [first | {"img": "data:image/png;base64,AAAA"}, {"id": 5, "text": "a"}, 7, first | {"text": {"a": 1}}, third]
    with served(classifier) as client:
        results = predicted(client, first, *bad, second)
        assert_alike([results[0], results[-1]], wanted)
        codes = [result["error"].rpartition("[")[2][:-1] for result in results[1:-1]]
        assert codes == ["media-damaged", "column-missing", "row-type", "cell-type", "model-failed"]
        assert results[1]["error"].startswith("rows:2:")
        assert (results[2]["id"], results[5]["id"]) == (5, third["id"])
        odd = json.dumps({"rows": [first | {"id": float("nan"), "text": "half \ud83d"}]})
        assert client.post("/predict", content=odd).json()["results"][0]["id"] is None


def test_an_upload_gives_what_json_gives_and_the_schema_has_the_models_columns(classifier, memes):
    (row,) = rows_of(memes, 1)
    with served(classifier) as client:
        files = {"img": (memes / "img/97.jpg").read_bytes()}
        uploaded = client.post("/predict?top_k=2", files=files, data={"text": row["text"]}).json()["results"]
        assert_alike(uploaded, predicted(client, {"img": row["img"], "text": row["text"]}, top_k=2))
        content = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"]
    jsonschema.validate({"rows": [row]}, schema)
    assert schema["properties"]["rows"]["items"]["required"] == ["img", "text"]
    assert content["multipart/form-data"]["schema"]["properties"]["img"]["format"] == "binary"


def test_a_table_whose_paths_are_built_from_columns_takes_the_pictures_themselves(memes):
    rows = [{"id": n, "rooms": n % 5, "price": 10.0 * n} for n in range(1, 25)]
    fields = {"image": {"path": [f"{memes}/img/{{id}}.jpg"] * 2, "size": 32}}
    fields |= {"number": {"column": "rooms"}, "target": {"column": "price"}}
    config = classify_config(memes, task="regress", data__fields=fields, trainer__steps=1)
    config = merged(config, data__train=write_rows("t.jsonl", rows), data__val=None)
    run = sennit.train(merged(config, model__encoders={"image": {"width": 16}}))
    wanted = sennit.load(run).predict([{"id": 3, "rooms": 2}])
    with served(run) as client:
        pictures = [uri(memes / "img/3.jpg")] * 2
        assert_alike(predicted(client, {"id": 3, "rooms": 2, "image": pictures}), wanted)
        assert {"name": "image", "kind": "image", "count": 2, "is_required": True} in columns(client)
        mixed = predicted(client, *({"rooms": rooms, "image": pictures} for rooms in ("1,234", "1,5")))
        assert mixed[0] == pytest.approx(predicted(client, {"rooms": "1,234", "image": pictures})[0], abs=1e-4)
    with served(run, allow_folder=memes) as client:
        assert_alike(predicted(client, {"id": 3, "rooms": 2}), wanted)


def columns(client):
    return client.get("/model").json()["tasks"][0]["columns"]


def test_an_imported_region_model_looks_its_features_up_and_nothing_beside_them():
    logits = write_mmf_run("mmf", "vilbert")
    rows = read_rows("mmf/data/dev.jsonl")
    sennit.import_mmf("mmf/save", "model")
    Path("mmf/data/features/00001.npy").rename("mmf/data/secret.npy")
    with served("model") as client:
        results = predicted(client, rows[0], rows[2], rows[0] | {"img": "../secret"})
    assert [result["label"] for result in results[:2]] == logits[[0, 2]].argmax(1).tolist()
    assert "media-missing" in results[2]["error"]


def test_a_request_names_its_task_where_the_model_has_several(memes):
    config = classify_config(memes, trainer__steps=1)
    data = {key: value for key, value in config.pop("data").items() if key != "workers"}
    task, (row,) = config.pop("task"), rows_of(memes, 1)
    sets = {"match": {"task": task, "data": data}}
    sets["colour"] = merged(sets["match"], data__fields__label={"column": "colour"})
    run = sennit.train(config | {"sets": sets})
    with served(run) as client:
        assert_alike(predicted(client, row, task="colour"), sennit.load(run).predict([row], task="colour"))
        assert '"match", "colour"' in client.post("/predict", json={"rows": [row]}).json()["error"]["message"]


def test_a_contrastive_model_searches_its_catalogue_and_takes_labels(dual, memes):
    catalogue, picture = str(memes / "val.jsonl"), memes / "img/100.jpg"
    predictor = sennit.load(dual)
    with served(dual, catalogue=catalogue) as client:
        found = client.post("/search", json={"text": "red cat", "top": 3}).json()["results"]
        assert_alike(found, predictor.search(catalogue, "red cat", top=3))
        assert client.post("/search", files={"image": picture.read_bytes()}).json()["results"][0]["id"] == 100
        assert "can name no URL" in client.post("/search", json={"image": str(picture)}).text
        assert client.post("/search", json={}).status_code == 400
        row = {"img": uri(picture)}
        assert_alike(predicted(client, row, labels=["red", "blue"]), predictor.zero_shot([row], ["red", "blue"]))


def test_a_text_may_be_uploaded_as_a_file_and_is_given_once(classifier, memes):
    (row,), picture = rows_of(memes, 1), ("img", (memes / "img/97.jpg").read_bytes())
    with served(classifier) as client:
        uploaded = client.post("/predict", files=[picture, ("text", row["text"].encode("utf-8-sig"))])
        assert_alike(uploaded.json()["results"], predicted(client, {"img": row["img"], "text": row["text"]}))
        assert "not UTF-8" in client.post("/predict", files=[picture, ("text", picture[1])]).text
        assert "more than once" in client.post("/predict", files=[picture], data={"text": ["a", "b"]}).text


def test_an_option_acts_wherever_it_is_put_or_is_refused(classifier, dual, memes):
    (row,), files = rows_of(memes, 1), {"img": (memes / "img/97.jpg").read_bytes()}
    with served(classifier) as client:
        in_query = client.post("/predict?top_k=1", json={"rows": [row]})
        in_form = client.post("/predict", files=files, data={"text": "a", "top_k": "1"})
        assert [len(response.json()["results"][0]["top"]) for response in (in_query, in_form)] == [1, 1]
        for query, options in (("?top_k=1", {"top_k": 2}), ("?topk=1", {}), ("", {"labels": ["a"]})):
            assert client.post(f"/predict{query}", json={"rows": [row], **options}).status_code == 400
        assert 'send the columns "img", "text"' in predicted(client, {"img": row["img"], "title": "a"})[0]["error"]
    with served(dual, catalogue=str(memes / "val.jsonl")) as client:
        assert len(client.post("/search?top=1", files={"image": files["img"]}).json()["results"]) == 1
        assert client.post("/search", files={"image": b"no picture" * 9}).status_code == 400
