"""The round trip through a real Label Studio, whose program `LABEL_STUDIO` names. CI does not have one."""

import json
import os
import socket
import subprocess
import time
from urllib.error import URLError
from urllib.request import urlopen

import pytest

USER, PASSWORD = "annotator@example.com", "only-for-this-test"
NO_CALLS_HOME = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "FEATURE_FLAGS_OFFLINE": "true",
}


@pytest.fixture
def server(tmp_path):
    if not (program := os.environ.get("LABEL_STUDIO")):
        pytest.skip("needs LABEL_STUDIO, the path of a label-studio program")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("starts a server, so it needs a network namespace with loopback alone")
    address = "http://127.0.0.1:8080"
    words = [program, "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", "8080"]
    words += ["--username", USER, "--password", PASSWORD]
    homes = dict.fromkeys(["LABEL_STUDIO_BASE_DATA_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(tmp_path))
    environment = homes | os.environ | NO_CALLS_HOME | {"PYTHONPATH": ""}
    with subprocess.Popen(words, env=environment, cwd=tmp_path) as process:
        try:
            while True:
                assert process.poll() is None
                try:
                    urlopen(f"{address}/health").close()
                    break
                except URLError:
                    time.sleep(1)
            yield address
        finally:
            process.terminate()


def test_answers_given_in_label_studio_come_back(server, browser, command, odd, relabelled, sheets, tmp_path):
    folder = tmp_path / "tasks"
    command("tasks", odd.audit, "--data", odd.data, "--tool", "label-studio", "--out", folder)
    page = browser.new_page(base_url=server)
    page.set_default_timeout(60_000)
    page.goto("/user/login/")
    page.fill("#email", USER)
    page.fill("#password", PASSWORD)
    page.press("#password", "Enter")
    page.wait_for_url(lambda url: "login" not in url)

    settings = {"title": "Checks", "label_config": (folder / "interface.xml").read_text()}
    project = page.request.post("/api/projects/", data=settings).json()["id"]
    upload = {"name": "tasks.json", "mimeType": "application/json"}
    upload["buffer"] = (folder / "tasks-001.json").read_bytes()
    imported = page.request.post(f"/api/projects/{project}/import", multipart={"file": upload})
    assert imported.json()["task_count"] == 4

    page.goto(f"/projects/{project}/data?labeling=1")
    for name, key in (odd.markup, "1"), ("=1+1", "2"), ("owl", "3"):
        page.get_by_text(f"Does this show {name}?", exact=True).wait_for()
        page.wait_for_function("() => [...document.images].some(image => image.naturalHeight >= 500)")
        page.keyboard.press(key)
        page.locator("input[type=radio]:checked").wait_for(state="attached")
        page.screenshot(path=tmp_path / f"answer-{key}.png")
        with page.expect_response(
            lambda reply: "/annotations" in reply.url and reply.request.method == "POST"
        ):
            page.get_by_role("button", name="Submit").first.click()
    assert page.evaluate("window.pwned") is None

    for kind in "JSON", "JSON_MIN":
        export, filled = tmp_path / f"{kind}.json", tmp_path / f"{kind}.csv"
        reply = page.request.get(f"/api/projects/{project}/export?exportType={kind}&download_all_tasks=true")
        export.write_bytes(reply.body())
        assert len(json.loads(reply.body())) >= 3
        assert relabelled(export) == {odd.pairs[1]: 1, odd.pairs[0]: -1}
        command("answers", odd.audit, "--export", export, "--out", filled)
        assert [row["value"] for row in sheets.read(filled)] == ["0", "1", "", "", "0"]
