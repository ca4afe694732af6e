"""Reading from and writing to servers on loopback, which share the machine's cores."""

import json
import os
import urllib.request

import numpy as np
import servers
from inputs import File, Server, Url
from measure import Call, Peak, Peer, Race

import pthrs

from .loading import stream

BUCKET = "benchmark"
S3_OPTIONS = Server(servers.s3)


def get_ranges(url):
    """Read a safetensors file of float16 with obstore."""
    import obstore

    base, _, name = url.rpartition("/")
    store = obstore.store.HTTPStore.from_url(base, client_options={"allow_http": True})
    length = int.from_bytes(obstore.get_range(store, name, start=0, length=8), "little")
    header = json.loads(bytes(obstore.get_range(store, name, start=8, length=length)))
    header.pop("__metadata__", None)
    offsets = 8 + length + np.array([entry["data_offsets"] for entry in header.values()])
    starts, ends = offsets.T.tolist()
    # By default it joins neighbouring ranges into one request, which is slower.
    bodies = obstore.get_ranges(store, name, starts=starts, ends=ends, coalesce=0)
    return {
        name: np.frombuffer(body, np.float16).reshape(entry["shape"])
        for (name, entry), body in zip(header.items(), bodies, strict=True)
    }


def get(url):
    """Make one plain request, whose body goes into a new array."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url) as response:
        body = np.empty(response.length, np.uint8)
        response.readinto(body)
    return body


def with_bucket(options):
    """Return s3fs's file system, once the bucket is there."""
    import s3fs

    store = s3fs.S3FileSystem(**options)
    store.makedirs(BUCKET, exist_ok=True)
    return store


def convert_to_s3(path, store):
    destination = f"s3://{BUCKET}/ours.safetensors"
    pthrs.convert(path, destination, overwrite=True, storage_options=store.storage_options)


def put_file(path, store):
    store.put_file(path, f"{BUCKET}/theirs.safetensors")


def uploaded(path, store):
    key = f"{BUCKET}/{os.path.basename(path)}"
    if not store.exists(key):
        store.put_file(path, key)
    return f"s3://{key}"


def cat_file(url, store):
    return store.cat_file(url)


LARGE = Url(servers.nginx, "large.safetensors")
OBSTORE = Peer("obstore's get_ranges", Call(get_ranges, LARGE))
THROTTLED = Url(servers.throttled, "one_tensor.safetensors")
INDEX = Url(servers.distant, "sixteen.shards", "/model.safetensors.index.json")
STORE = Call(with_bucket, S3_OPTIONS)
TO_UPLOAD = File("large.safetensors")
ON_S3 = Call(uploaded, File("cnn.safetensors"), STORE)

ROWS = [
    Race("HTTP: load, large", Call(pthrs.load, LARGE), OBSTORE),
    Race("HTTP: stream, large", Call(stream, LARGE), OBSTORE),
    Race("HTTP: load, large torch file", Call(pthrs.load, Url(servers.nginx, "large.pt")), OBSTORE),
    Race(
        "HTTP: one tensor, at 50 MB/s a request",
        Call(pthrs.load, THROTTLED),
        Peer("one request", Call(get, THROTTLED)),
        compare=False,
    ),
    Race(
        "HTTP: 16 shards, at 50 ms a request",
        Call(pthrs.load, INDEX),
        Peer("one request for the index", Call(get, INDEX)),
        target=None,
        compare=False,
    ),
    Race(
        "S3: load, CNN",
        Call(pthrs.load, ON_S3, storage_options=S3_OPTIONS),
        Peer("s3fs's cat_file", Call(cat_file, ON_S3, STORE)),
        compare=False,
    ),
    Race(
        "S3: convert to it, large",
        Call(convert_to_s3, TO_UPLOAD, STORE),
        Peer("s3fs's put_file", Call(put_file, TO_UPLOAD, STORE)),
        target=0.8,
        compare=False,
    ),
    Peak("S3: convert to it, memory", Call(convert_to_s3, TO_UPLOAD, STORE), limit=200),
]
