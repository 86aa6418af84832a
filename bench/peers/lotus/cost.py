"""LOTUS's sem_map: one row per request. Its model cascades apply to filters, joins and top-k only."""

import json

from without_torch import LM, lotus
from work import MODEL, RESPONSE_FORMAT, save, texts, work

import pandas as pd

# The SDK's retries follow Retry-After. LOTUS's own tpm_limit would send a minute's tokens at once.
model = LM(MODEL, api_base=work.url, max_batch_size=work.concurrency, max_retries=1000)
lotus.settings.configure(lm=model, enable_cache=False)
table = pd.DataFrame({"text": texts}).sem_map("{text}", system_prompt=work.system, response_format=RESPONSE_FORMAT)
save({"id": index, **json.loads(output)} for index, output in enumerate(table["_map"]))
