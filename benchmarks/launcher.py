"""Runs a command and writes its measurements as JSON: python launcher.py REPORT_PATH TIMEOUT COMMAND...

On Linux a process's peak memory starts at that of its parent, so the parent must be as small as this one.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

if __name__ == "__main__":
    report_path, timeout, *command = sys.argv[1:]
    start_time = time.perf_counter()
    try:
        exit_code = subprocess.run(command, timeout=float(timeout) or None).returncode
    except subprocess.TimeoutExpired:
        sys.exit(f"timed out after {timeout} s")
    except OSError as error:
        sys.exit(str(error))
    seconds = time.perf_counter() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * BYTES_PER_MAXRSS_UNIT / 1e6
    Path(report_path).write_text(json.dumps({"seconds": seconds, "peak_megabytes": peak_megabytes}))
    sys.exit(f"exited with status {exit_code}" if exit_code else 0)
