"""infra/kubernetes, brought up with the manual's commands. KubeRay's probes need the image's own Ray."""

import pytest

import farm
from tests.infra.stand_ins.compose import Compose
from tests.infra.stand_ins.kubernetes import Kubernetes
from tests.support import scalings, wait_until


@pytest.mark.large
def test_the_pods_become_ready_build_from_no_workers_and_leave_in_time(built_image, host):
    outside_the_cluster = Compose(host, built_image)
    outside_the_cluster.up("postgres", "s3")
    given = outside_the_cluster.services["server"]["environment"]
    database = given["FARM_DB"].replace("@", f":{given['PGPASSWORD']}@")
    s3 = {name: value for name, value in given.items() if name.startswith("AWS_")}
    cluster = Kubernetes(host, built_image, s3=s3, cache={"FARM_STORE": given["FARM_STORE"], "FARM_DB": database})
    token = cluster.create_token()
    (head := cluster.start_head()).wait_until_ready()
    first, second = cluster.start_servers()
    for server in (first, second):
        server.wait_until_ready()
    (port,) = cluster.objects["Service"]["spec"]["ports"]

    with farm.Client(first.url(port["targetPort"]), token) as client:
        job = client.submit(scalings(range(10)), "sm_80, gfx942")
        (worker := cluster.start_worker(cpus=2)).wait_until_ready()
        wait_until(lambda: client.job(job).compiled)
    assert first.delete() == 0
    with farm.Client(second.url(port["targetPort"]), token) as client:
        assert client.wait(job).compiled == 20
        assert client.wait(client.submit(scalings([10]), "sm_80")).compiled == 1

        # Without Ray a server still answers lookups, so it must stay in the Service.
        worker.delete()
        head.delete()
        assert (second.passes("readinessProbe"), client.lookup(scalings([0]), "sm_80").hits) == (True, 1)

    # Without the index it leaves the Service, but a restart would not help.
    outside_the_cluster.stop("postgres")
    wait_until(lambda: not second.passes("readinessProbe"))
    assert second.passes("livenessProbe")
    assert second.delete() == 0
