"""What the Python peers share: the work of bench/clients/work.ts, and settings that turn telemetry off."""

import json
import os
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

os.environ.update(
    OPENAI_API_KEY="none",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    # Tokenizers come from LiteLLM's wheel, and are not downloaded.
    TIKTOKEN_CACHE_DIR=f"{sysconfig.get_path('purelib')}/litellm/litellm_core_utils/tokenizers",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TELEMETRY_ENABLED="false",
    NEMO_TELEMETRY_ENABLED="false",
    RAY_USAGE_STATS_ENABLED="0",
)

work = SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))
texts = [json.loads(line)["text"] for line in Path(work.input).read_text().splitlines()]
# A name in the peers' price tables, which spares them a failed look-up for each request. The endpoint takes any.
MODEL = "gpt-4o-mini"
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": work.schema}}


def group_prompt(name, answers):
    return "\n".join([name, *answers])


def widen_litellm_pool():
    """Its default pool would hold a peer to 100 calls at once."""
    import httpx
    import litellm

    litellm.client_session = httpx.Client(limits=httpx.Limits(max_connections=work.concurrency, max_keepalive_connections=20))


def save(answers):
    Path("answers.jsonl").write_text("".join(json.dumps(answer) + "\n" for answer in answers if answer))


def level_by_level(ask_all):
    """For peers whose operators each take a whole table."""
    answers = ask_all(texts)
    for level in work.levels:
        answers = ask_all([group_prompt(group["name"], [answers[at] for at in group["children"]]) for group in level])
    save(answers)
