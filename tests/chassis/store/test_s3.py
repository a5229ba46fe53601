"""What the S3 store does beyond the stores' contract, on a real server."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.kafka import free_ports
from tests.support.s3 import S3
from tiltyard_chassis.errors import BadInputError, PermanentError, TransientError
from tiltyard_chassis.settings.s3 import S3Settings
from tiltyard_chassis.store.s3_client import Location, make_client
from tiltyard_chassis.store.s3_upload import part_size

MIB = 1 << 20


@pytest.fixture
def client(s3):
    return make_client(S3Settings(s3_endpoint_url=s3.endpoint))


def test_a_large_file_goes_up_in_parts_side_by_side_and_comes_back_whole(s3, client, tmp_path):
    together, numbers = threading.Barrier(3, timeout=120), []

    def meet(params, **_):
        numbers.append(params["PartNumber"])
        if params["PartNumber"] <= 3:
            together.wait()

    client.meta.events.register("provide-client-params.s3.UploadPart", meet)
    store = s3.store(tmp_path, client=client, s3_part_mib=5, s3_concurrency=3)
    data = random.Random(1).randbytes(16 * MIB + 7)
    with store.upload("i/a/shard", len(data)) as upload:
        for start in range(0, len(data), 3 * MIB + 1):
            upload.write(data[start : start + 3 * MIB + 1])

    assert sorted(numbers) == [1, 2, 3, 4]
    assert store.read("i/a/shard") == data


def test_a_part_that_is_damaged_on_the_way_fails_the_upload(s3, client, tmp_path):
    def damage(params, **_):
        params["Body"] = b"x" * len(params["Body"])

    client.meta.events.register("provide-client-params.s3.UploadPart", damage)
    store = s3.store(tmp_path, client=client)
    with pytest.raises(TransientError), store.upload("i/a/shard", 4) as upload:
        upload.write(b"abcd")
    assert store.files("i") == []


def test_an_empty_file_can_be_streamed(s3, tmp_path):
    store = s3.store(tmp_path)
    with store.upload("i/a/empty", 0):
        pass
    assert store.read("i/a/empty") == b""


def test_no_file_needs_more_parts_than_s3_allows():
    assert part_size(5 * 2**30, 16 * MIB) == 16 * MIB
    assert 500 * 2**30 / part_size(500 * 2**30, 16 * MIB) <= 10_000


def test_more_keys_than_one_page_are_listed_and_deleted(s3, tmp_path):
    store = s3.store(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store.write(f"i/a/{n}", b""), range(1005)))
    assert len(store.files("i/a")) == 1005
    store.delete("i/a")
    assert s3.keys(store.location.url()) == []


def test_a_folder_with_only_an_abandoned_upload_is_found_and_deleted(s3, client, tmp_path):
    store = s3.store(tmp_path)
    bucket, prefix = store.location
    client.create_multipart_upload(Bucket=bucket, Key=f"{prefix}i/a/shard")
    assert store.folders("i") == ["i/a"]
    store.delete("i/a")
    assert not client.list_multipart_uploads(Bucket=bucket, Prefix=prefix).get("Uploads")


def test_a_delete_that_the_server_refuses_is_permanent(s3, tmp_path):
    store = s3.store(tmp_path)
    store.write("i/a/shard", b"1")
    reader = s3.store(tmp_path, store.location.url(), client=s3.client("reader"))
    with pytest.raises(PermanentError, match=r"AccessDenied.*permission"):
        reader.delete("i/a")
    assert store.files("i") == [("i/a/shard", 1)]


@pytest.mark.parametrize(
    ("code", "kind"), [("AccessDenied", PermanentError), ("InternalError", TransientError)]
)
def test_a_key_that_fails_inside_a_200_fails_the_delete(s3, client, tmp_path, code, kind):
    def fail_one(parsed, **_):
        parsed["Errors"] = [{"Key": "i/a/1", "Code": code}]

    client.meta.events.register("after-call.s3.DeleteObjects", fail_one)
    store = s3.store(tmp_path, client=client)
    store.write("i/a/1", b"")
    store.write("i/a/2", b"")
    with pytest.raises(kind, match=f"1 of the 2 keys .*{code}"):
        store.delete("i/a")


def test_the_local_copy_follows_the_bucket_and_goes_with_it(s3, client, tmp_path):
    fetched = []
    client.meta.events.register(
        "provide-client-params.s3.GetObject", lambda params, **_: fetched.append(params["Key"][-1])
    )
    store = s3.store(tmp_path, client=client)
    store.write("i/a/x", b"old")
    store.write("i/a/y", b"same")
    store.local_path("i/a")
    store.write("i/a/x", b"new")
    path = store.local_path("i/a")
    assert (path / "x").read_bytes() == b"new"
    assert fetched == ["x", "y", "x"]
    store.delete("i/a")
    assert not path.exists()


def test_a_missing_bucket_is_not_mistaken_for_a_missing_file(s3, tmp_path):
    with pytest.raises(PermanentError, match="Create the bucket"):
        s3.store(tmp_path, "s3://no-such-bucket").read("i/a/manifest")


def test_wrong_or_absent_credentials_name_their_remedy(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(PermanentError, match="Check the access key") as wrong:
        s3.store(tmp_path).files("i")
    assert "a-wrong-secret" not in str(wrong.value)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(PermanentError, match="no credentials"):
        s3.store(tmp_path).files("i")


def test_an_outage_is_transient(tmp_path):
    down = S3(f"http://127.0.0.1:{free_ports(1)[0]}")
    client = make_client(S3Settings(s3_endpoint_url=down.endpoint), attempts=1)
    with pytest.raises(TransientError, match="no answer"):
        down.store(tmp_path, client=client).read("i/a/manifest")


def test_an_address_reads_the_same_with_any_slashes():
    assert Location.parse("s3://b") == Location.parse("s3://b/") == ("b", "")
    assert Location.parse("s3://b/x//y/") == Location.parse("s3://b/x/y") == ("b", "x/y/")


@pytest.mark.parametrize("url", ["s3://", "s3:///x", "s3://b/x/../y", "s3://key:secret@b/x"])
def test_a_malformed_address_is_refused_unquoted(url):
    with pytest.raises(BadInputError, match="malformed") as refusal:
        Location.parse(url)
    assert "secret" not in str(refusal.value)
