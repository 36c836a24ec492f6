"""AutoGluon MultiModal's side of `benchmarks.results`. It runs in an environment of its own, on one JSON argument."""

import json
import sys
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

job = json.loads(sys.argv[1])


def table(file: str) -> pd.DataFrame:
    rows = pd.read_csv(file, keep_default_na=False)
    pictures = {
        name: [str(Path(file).parent / template.format(**row)) for row in rows.to_dict("records")]
        for name, template in job["pictures"].items()
    }
    return rows[[*job["columns"], job["label"]]].assign(**pictures)


predictor = MultiModalPredictor(job["label"], problem_type=job["problem"], path=job["folder"], verbosity=2)
predictor.fit(
    table(job["train"]),
    time_limit=job["seconds"],
    column_types=job["columns"],
    hyperparameters={
        "model.timm_image.checkpoint_name": job["image_encoder"],
        "model.timm_image.image_size": job["image_size"],
        "model.hf_text.checkpoint_name": job["text_encoder"],
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    },
    seed=0,
)
test = table(job["test"])
said, truths = predictor.predict(test), test[job["label"]]
print(float((said - truths).abs().mean() if job["problem"] == "regression" else (said == truths).mean()))
