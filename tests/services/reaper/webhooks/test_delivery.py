"""Real processes and real HTTP. The receivers verify with the `standardwebhooks` package."""

import pytest

from tests.support.installation import Installation, eventually, installation, on_kafka
from tests.support.webhook_receiver import OTHER_SECRET, SECRET, webhook_receiver
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings import load_settings
from tiltyard_chassis.state.follower import scan_all
from tiltyard_schemas import Topic


@pytest.mark.parametrize("bus", ["embedded", pytest.param("kafka", marks=pytest.mark.soak)])
def test_webhooks_survive_a_killed_reaper_a_failing_receiver_and_a_restore(bus, tmp_path, request):
    on_bus = on_kafka(request.getfixturevalue("kafka")) if bus == "kafka" else {}
    (secrets := tmp_path / "secrets").write_text(SECRET)
    with webhook_receiver(status=503) as ci, webhook_receiver(status=None) as dead:
        webhooks = {
            "dead": {"url": dead.url, "secret": SECRET},
            "ci": {"url": ci.url, "secret_file": str(secrets)},
        }
        settings = {"webhooks": webhooks, "webhook_timeout_seconds": 600, **on_bus}
        with installation(tmp_path / "home", start=False, **settings) as site:
            site.start("reaper", "gateway")
            eventually(lambda: site.events(Topic.WEBHOOKS))
            site.client.submit(site.tiny(), "m")
            site.client.deactivate("m", "Dull \N{SLEEPING FACE}")
            eventually(lambda: len(ci.attempts) >= 2)
            assert site.metric(
                "reaper", 'tiltyard_webhook_attempts_total{outcome="failed",receiver="ci"}'
            )
            site.kill("reaper")
            site.client.reactivate("m")
            site.client.deactivate("m")
            assert [each["waiting"] for each in site.command("webhooks", "--json")] == [1, 1]

            # The receiver moves to a new key while both sign.
            ci.secret, ci.status = OTHER_SECRET, 204
            secrets.write_text(f"\ufeff{SECRET}\r\n{OTHER_SECRET}\r\n")
            site.start("reaper")
            eventually(
                lambda: site.command("webhooks", "--json")[1]["waiting"] == 0 and ci.taken[1:]
            )
            assert [body["data"]["reason"] for _, body in ci.taken] == [
                "Dull \N{SLEEPING FACE}",
                None,
            ]
            assert ci.attempts[:-1] == [ci.taken[0][0]] * len(ci.attempts[:-1])
            assert (dead.attempts, dead.taken) == ([ci.taken[0][0]] * 2, [])
            site.stop()

            async def everything(bus):
                return [each.value async for batch in scan_all(bus, list(Topic)) for each in batch]

            written = b"".join(site.on_bus(everything)).decode() + site.log("reaper")
            assert "The webhook receiver ci answered 503" in written
            assert not any(each in written for each in (SECRET[6:], "pR1vAtEpAtH"))
            for name, flags in {"restored": ["--adopt"], "copied": []}.items():
                site.command("replay", "all", "--to", f"sqlite:///{tmp_path}/{name}", *flags)

        for name in ("restored", "copied"):
            ci.taken.clear()
            elsewhere = settings | {"bus": f"sqlite:///{tmp_path}/{name}"}
            with installation(tmp_path / f"{name}-home", start=False, **elsewhere) as site:
                site.start("reaper", "gateway")
                own = site.events(Topic.CONTROL)[0].subject
                eventually(
                    lambda s=site, own=own: s.events(Topic.WEBHOOKS)[-1].data.installation == own
                )
                site.client.reactivate("m")
                site.client.deactivate("m", name)
                eventually(lambda: ci.taken)
                assert [body["data"]["reason"] for _, body in ci.taken] == [name]


def test_a_test_message_shows_how_each_receiver_answers(tmp_path):
    secret = Installation(tmp_path).command("webhooks", "secret").strip()
    with webhook_receiver(secret=secret) as right, webhook_receiver() as wrong:
        webhooks = {
            "right": {"url": right.url, "secret": secret},
            "wrong": {"url": wrong.url, "secret": secret},
            "lost": {"url_file": str(tmp_path / "url"), "format": "slack"},
        }
        site = Installation(tmp_path, webhooks=webhooks)
        assert site.command("webhooks", "test", code=1).splitlines()[:3] == [
            "right took the test message.",
            "wrong answered 401.",
            f"lost needs {tmp_path}/url, which cannot be read: No such file or directory.",
        ]
        assert right.taken[0][1]["type"] == "webhook.test"
        assert "Name one of right, wrong" in site.command("webhooks", "test", "rihgt", code=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"secret": "hunter2-hunter2"}, "a secret is whsec_ and 24 to 64 bytes"),
        ({"secret": "whsec_aHVudGVyMg=="}, "a secret is whsec_ and 24 to 64 bytes"),
        ({"secret": None}, "give it a secret"),
        ({"url": "hooks.invalid/hunter2"}, "give one URL"),
        ({"url": None}, "give either url or url_file"),
        ({"events": ["redy"]}, "submission.ready"),
    ],
)
def test_a_wrong_setting_is_refused_without_being_quoted(fields, message, tmp_path):
    webhook = {"url": "https://hooks.invalid/hunter2", "secret": SECRET} | fields
    with pytest.raises(BadInputError, match=message) as refused:
        load_settings(home=tmp_path, webhooks={"ci": webhook})
    assert "hunter2" not in str(refused.value)
