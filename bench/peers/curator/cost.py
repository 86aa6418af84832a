"""Curator in batch mode: one row per request, at half price."""

import os

from work import MODEL, RESPONSE_FORMAT, save, texts, work

os.environ.update(CURATOR_DISABLE_CACHE="true", CURATOR_DISABLE_RICH_DISPLAY="1")

import json

from bespokelabs import curator


class Classifier(curator.LLM):
    def prompt(self, row):
        return [{"role": "system", "content": work.system}, {"role": "user", "content": row["text"]}]

    def parse(self, row, response):
        return {"id": row["id"], **json.loads(response)}


classifier = Classifier(
    model_name=MODEL,
    backend="openai",
    batch=True,
    generation_params={"response_format": RESPONSE_FORMAT},
    backend_params={"base_url": work.url, "batch_check_interval": 1},
)
save(classifier([{"id": index, "text": text} for index, text in enumerate(texts)]).dataset)
