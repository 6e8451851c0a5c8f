"""python -m fuzz ops|loader SECONDS FIRST_SEED"""

import importlib
import itertools
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

name, seconds, first = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
fuzzer, outcomes = importlib.import_module(f"fuzz.{name}"), Counter()
end = time.monotonic() + seconds
for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
    Path(f"{name}.seed").write_text(str(seed))  # a sanitizer's report does not name it
    try:
        outcomes[fuzzer.run(seed)] += 1
    except Exception:
        outcomes["FAULT"] += 1
        print(f"{name}, seed {seed}: {traceback.format_exc(-3)}", flush=True)
print(f"{name}: {dict(outcomes)}")
sys.exit("FAULT" in outcomes)
