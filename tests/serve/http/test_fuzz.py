import subprocess

import pytest

from support.server import RINGMILL, serving


@pytest.mark.full
def test_schemathesis_finds_no_server_error(tiny, tmp_path, long):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = [
        "--checks",
        checks,
        "--seed",
        "1",
        "--max-examples",
        "150" if long else "20",
        "--suppress-health-check",
        "all",
        *([] if long else ["--phases", "fuzzing"]),
    ]
    with serving(tiny(), max_context=64) as server:
        arguments = [RINGMILL.with_name("schemathesis"), "run", f"{server.url}/openapi.json", *flags]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:]
        assert server.metrics()["generation_tokens_total"] > 0
        server.wait_until_idle()
