"""DocETL's map with batch_prompt: several rows per request, after the shared text so that the prefix is cached."""

import json
from pathlib import Path

from work import MODEL, save, texts, widen_litellm_pool, work

from docetl.runner import DSLRunner

widen_litellm_pool()
# A batch's schema cannot hold an enum, so the prompt lists the intents.
shared_text = f"{work.system}\nIntents: {','.join(work.schema['properties']['intent']['enum'])}\n"
operation = {
    "name": "classify",
    "type": "map",
    "prompt": shared_text + "{{ input.text }}",
    "batch_prompt": shared_text + "Classify each in order.{% for input in inputs %}\n{{ input.text }}{% endfor %}",
    "max_batch_size": work.rowsPerRequest,
    "output": {"schema": {"intent": "string"}},
    # The SDK's retries follow Retry-After. DocETL's own backoff starts at 4 s.
    "litellm_completion_kwargs": {"max_retries": 1000},
    "timeout": 600,
}
config = {
    "default_model": MODEL,
    "default_lm_api_base": work.url,
    "bypass_cache": True,
    "datasets": {"rows": {"type": "memory", "path": [{"id": index, "text": text} for index, text in enumerate(texts)]}},
    "operations": [operation],
    "pipeline": {
        "steps": [{"name": "intents", "input": "rows", "operations": ["classify"]}],
        "output": {"type": "file", "path": "intents.json"},
    },
}
DSLRunner(config, max_threads=work.concurrency).load_run_save()
save(json.loads(Path("intents.json").read_text()))
