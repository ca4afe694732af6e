"""Read over HTTP from a loopback server that adds latency or holds each connection to a rate.

    python benches/remote.py [shards] [tensor] [unthrottled] [nginx]

It needs torch and safetensors, which write the files. The server is another process, and each
reading has a process of its own. Every run opens the checkpoint anew. The last part needs
nginx on the path, and obstore as its peer.
"""

import argparse
import json
import multiprocessing
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import measure
import numpy as np

import pthrs

PARTS = ("shards", "tensor", "unthrottled", "nginx")
SHARDS, SHARD_BYTES, LATENCY = 16, 10**6, 0.05
TENSOR_BYTES, RATE = 256 * 10**6, 20e6
FILES = {"safetensors": "model.safetensors", "torch ZIP": "pytorch_model.bin"}
SPAWN = multiprocessing.get_context("spawn")
# What a throttled connection sends at a time.
BURST = 128 << 10


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        folder, latency, rate, requests = self.server.settings
        with requests.get_lock():
            requests.value += 1
        time.sleep(latency)
        path, headers = folder / self.path.lstrip("/"), {"ETag": '"1"'}
        status, span = (200, range(path.stat().st_size)) if path.is_file() else (404, range(0))
        if span and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, size, span = 206, len(span), span[int(asked[1]) : int(asked[2]) + 1]
            headers["Content-Range"] = f"bytes {span.start}-{span[-1]}/{size}"
        self.send_response(status)
        for name, value in {"Content-Length": len(span), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if span:
            self.send_span(path, span, rate)

    def send_span(self, path, span, rate):
        began, step = time.perf_counter(), BURST if rate else len(span)
        with path.open("rb") as file:
            for at in span[::step]:
                count = min(step, span.stop - at)
                if rate:
                    due = began + (at + count - span.start) / rate
                    time.sleep(max(0, due - time.perf_counter()))
                self.connection.sendfile(file, at, count)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def serve(pipe, *settings):
    server = Server(("127.0.0.1", 0), Handler)
    server.settings = settings
    pipe.send(server.server_port)
    server.serve_forever()


@contextmanager
def served(folder, latency=0, rate=None):
    """The folder's URL, and a count of the requests."""
    (ours, theirs), requests = SPAWN.Pipe(), SPAWN.Value("q")
    process = SPAWN.Process(target=serve, args=(theirs, folder, latency, rate, requests))
    process.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}", requests
    finally:
        process.kill()
        process.join()


def weights(count, nbytes):
    rng = np.random.default_rng(0)
    return {f"w{n}": rng.random(nbytes // 4, np.float32) for n in range(count)}


def write(folder, count, nbytes, sharded):
    """A model folder in each format, as transformers lays one out."""
    import safetensors.torch
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in weights(count, nbytes).items()}
    for file in FILES.values():
        (stem, suffix), homes = file.split("."), {}
        (own := folder / suffix).mkdir(parents=True)
        (own / "config.json").write_text("{}")
        save = torch.save if suffix == "bin" else safetensors.torch.save_file
        for number, name in enumerate(tensors if sharded else (), 1):
            homes[name] = f"{stem}-{number:05}-of-{count:05}.{suffix}"
            save({name: tensors[name]}, own / homes[name])
        if sharded:
            (own / f"{file}.index.json").write_text(json.dumps({"weight_map": homes}))
        else:
            save(tensors, own / file)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(function, *arguments).result()


def get(url, **headers):
    """One plain request, whose body goes into a new array."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers=headers)) as response:
        response.readinto(body := np.empty(response.length, np.uint8))
    return body


def stream(url, **keywords):
    with pthrs.open(url, **keywords) as checkpoint:
        return dict(checkpoint.stream())


def checked_seconds(read, recipe, runs):
    """After one run, whose result is compared with what was saved."""
    measure.check_same(read(), weights(*recipe))
    return measure.seconds(read, runs)


def reading(requests, recipe, runs, url, read=pthrs.load, **keywords):
    """The seconds and the requests of one run."""
    before = requests.value
    seconds = apart(checked_seconds, partial(read, url, **keywords), recipe, runs)
    return seconds, (requests.value - before) // (runs + 1)


def table(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}")


def shards(folder, runs):
    recipe = SHARDS, SHARD_BYTES
    apart(write, folder, *recipe, True)
    with served(folder, LATENCY) as (url, requests):
        one = measure.seconds(partial(get, f"{url}/bin/config.json"), runs)
        title = f"{SHARDS} shards of 1 MB, where one request takes {one * 1000:.0f} ms"
        table(title, "Format", "URL of", "ms", "Requests", "Times one request")
        for name, file in FILES.items():
            ends = {
                "The folder": "/",
                "The folder, no slash": "",
                "The index": f"/{file}.index.json",
            }
            for way, end in ends.items():
                seconds, count = reading(requests, recipe, runs, f"{url}/{file.split('.')[1]}{end}")
                print(f"| {name} | {way} | {seconds * 1000:.0f} | {count} | {seconds / one:.1f} |")


def rates(folder, runs, title, recipe, rate, ways):
    apart(write, folder, *recipe, False)
    with served(folder, rate=rate) as (url, requests):
        urls = {name: f"{url}/{file.split('.')[1]}/{file}" for name, file in FILES.items()}
        plain = partial(get, urls["safetensors"])
        one, size = apart(measure.seconds, plain, 1 if rate else runs), recipe[0] * recipe[1] / 1e6
        title += f", where one plain request gives {size / one:.0f} MB/s"
        table(title, "Format", "Call", "MB/s", "Requests", "Times as fast")
        for name, own in urls.items():
            for way, keywords in ways.items():
                seconds, count = reading(requests, recipe, runs, own, **keywords)
                print(f"| {name} | {way} | {size / seconds:.0f} | {count} | {one / seconds:.2f} |")


def tensor(folder, runs):
    title = "One tensor of 256 MB, with each connection held to 20 MB/s"
    ways = {"`load`": {}, '`load(backend="python")`': {"backend": "python"}}
    rates(folder, runs, title, (1, TENSOR_BYTES), RATE, ways)


def unthrottled(folder, runs):
    ways = {"`load`": {}, "`load(threads=1)`": {"threads": 1}, "`stream`": {"read": stream}}
    for count in (1, 64):
        title = f"256 MB in {count} tensor{'s' * (count > 1)}, unthrottled"
        rates(folder / str(count), runs, title, (count, TENSOR_BYTES // count), None, ways)


@contextmanager
def served_by_nginx(folder):
    """The folder's URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/temp;" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ {temporary} "
        f"access_log off; sendfile on; server {{ listen 127.0.0.1:{port}; root {folder}; }} }}"
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as server:
        try:
            time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def nginx(folder, runs):
    import obstore
    import safetensors.numpy

    count, nbytes = 64, 16 * 10**6
    arrays = weights(count, nbytes)
    safetensors.numpy.save_file(arrays, path := folder / "model.safetensors")
    starts = [path.stat().st_size - nbytes * number for number in range(count, 0, -1)]

    def get_ranges(url):
        store = obstore.store.HTTPStore.from_url(url, client_options={"allow_http": True})
        return obstore.get_ranges(store, path.name, starts=starts, lengths=[nbytes] * count)

    with served_by_nginx(folder) as url:
        peer = measure.seconds(partial(get_ranges, url), runs)
        title = f"1 GB from nginx, where obstore gives {count * nbytes / peer / 1e6:.0f} MB/s"
        table(title, "Format", "Call", "MB/s", "Times as fast")
        for way, read in {"`load`": pthrs.load, "`stream`": stream}.items():
            call = partial(read, f"{url}/{path.name}")
            measure.check_same(dict(sorted(call().items())), dict(sorted(arrays.items())))
            seconds = measure.seconds(call, runs)
            rate = count * nbytes / seconds / 1e6
            print(f"| safetensors | {way} | {rate:.0f} | {peer / seconds:.2f} |")


def main():
    os.environ["no_proxy"] = "127.0.0.1"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--runs", type=int, default=5, help="how many to take the median of")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            globals()[part](Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
