import json

from without_torch import LM, lotus
from work import MODEL, RESPONSE_FORMAT, level_by_level, widen_litellm_pool, work

import pandas as pd

widen_litellm_pool()
model = LM(MODEL, api_base=work.url, max_batch_size=work.concurrency, **work.parameters)
lotus.settings.configure(lm=model, enable_cache=False)


def ask_all(texts):
    table = pd.DataFrame({"text": texts}).sem_map("{text}", system_prompt=work.system, response_format=RESPONSE_FORMAT)
    return [json.loads(answer)["redacted"] for answer in table["_map"]]


level_by_level(ask_all)
