import os

from work import MODEL, RESPONSE_FORMAT, level_by_level, work

os.environ.update(CURATOR_DISABLE_CACHE="true", CURATOR_DISABLE_RICH_DISPLAY="1")

import json

from bespokelabs import curator
from bespokelabs.curator.request_processor.online.openai_online_request_processor import OpenAIOnlineRequestProcessor

# Spares it a request that asks the endpoint for limits, which are given below.
OpenAIOnlineRequestProcessor.get_header_based_rate_limits = lambda self: (0, 0)


class Redactor(curator.LLM):
    def prompt(self, row):
        return [{"role": "system", "content": work.system}, {"role": "user", "content": row["text"]}]

    def parse(self, row, response):
        return json.loads(response)


redactor = Redactor(
    model_name=MODEL,
    backend="openai",
    generation_params={**work.parameters, "response_format": RESPONSE_FORMAT},
    backend_params={
        "base_url": work.url,
        "max_concurrent_requests": work.concurrency,
        "max_requests_per_minute": 10**9,
        "max_tokens_per_minute": 10**12,
    },
)
level_by_level(lambda texts: list(redactor([{"text": text} for text in texts]).dataset["redacted"]))
