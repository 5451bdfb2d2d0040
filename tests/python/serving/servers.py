import re
import signal
import subprocess
import sys
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "low-water"
TEMPLATE = (
    "{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.place }}{% endfor %}<|end|>"
    "{% endfor %}<|turn|>assistant"
)
NO_STOP = {"logit_bias": {"401": -100}}


class Server:
    """`regard serve`, in a process of its own."""

    def __init__(self, folder, *arguments):
        command = [sys.executable, "-m", "regard", "serve", "--port", "0", *arguments]
        self.process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        line = self.process.stdout.readline()
        found = re.search(r"Serving .* at (http://127\.0\.0\.1:(\d+))/v1", line)
        assert found, line + self.process.stdout.read()
        self.url, self.port = found[1], int(found[2])
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.communicate()

    def client(self, key=KEY):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"regard_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays at {self.metric(name)}"
            time.sleep(0.005)

    def stop(self):
        """The exit status, and all that it wrote after its first line."""
        self.process.send_signal(signal.SIGTERM)
        output = self.process.stdout.read()
        return self.process.wait(60), output
