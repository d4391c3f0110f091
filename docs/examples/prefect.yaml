# A nightly run on a Prefect work pool. docs/schedules.md has the commands. Change the two paths.
name: jepaflow
pull: []    # jepaflow is installed where the worker runs, so there is no code to fetch

deployments:
  - name: scans-on-a-pool
    entrypoint: jepaflow.flows.pretrain.pretrain
    parameters:
      config: /srv/scans/scans.yaml
      if_changed: true
    schedules:
      - cron: "0 2 * * *"
        timezone: Europe/Lisbon
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: jepaflow
      job_variables:
        env:
          JEPAFLOW_WORKSPACE: /srv/scans/.jepaflow
