"""An outside producer's feedback on Apache Kafka, through a killed scorer. No engine runs."""

import pytest
from confluent_kafka.admin import NewTopic

from tests.support.installation import eventually, installation, on_kafka
from tests.support.producers import OutsideProducer, admin_of
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_chassis.pseudonyms import pseudonym


@pytest.mark.soak
def test_a_producers_feedback_counts_once_in_a_topic_that_it_made_itself(kafka, tmp_path):
    settings = on_kafka(kafka)
    prefix = settings["topic_prefix"]
    admin = admin_of(kafka)
    admin.create_topics([NewTopic(prefix + "feedback", 3)])[prefix + "feedback"].result()
    with installation(tmp_path, start=False, **settings) as site:
        site.start("gateway", "scorer")
        client, producer = site.client, OutsideProducer(kafka, prefix, transactional=True)
        producer.send(("control", "ExperimentStarted", "trial", {"arms": ["a", "b"]}))
        eventually(lambda: client.experiment("trial").status == "running")
        arms = {f"user-{n}": client.arm("trial", f"user-{n}") for n in range(120)}
        name = client.overview().installation

        def minutes(of_a, of_b):
            for user, arm in arms.items():
                data = {"metric": "minutes", "value": of_a if arm == "a" else of_b}
                yield "feedback", "FeedbackGiven", pseudonym(name, user), data

        def figures():
            report = client.experiment_metric("trial", "minutes", better="higher")
            return [(each.mean, each.verdict) for each in report.arms]

        producer.send(*minutes(1000, 0), end="abort")
        producer.send(*minutes(10, 20))
        eventually(lambda: figures() == [(10, "baseline"), (20, "better")])
        site.kill("scorer")
        producer.send(*minutes(20, 0))
        site.start("scorer")
        eventually(lambda: figures() == [(15, "baseline"), (10, "worse")])
        eventually(
            lambda: not any(e.lag for e in site.on_bus(lags) if e.topic == "feedback"), pause=1
        )
        shown = site.command("experiment", "show", "trial", "--metric", "minutes")
        assert "lower" in shown
        print(shown, site.command("experiment", "show", "trial"))
