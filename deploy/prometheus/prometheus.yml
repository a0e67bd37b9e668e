global:
  scrape_interval: 5s # an update of a small model takes about ten seconds
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: learner
    static_configs: [{targets: ["learner:9400"]}]
  - job_name: worker
    # Docker answers a service's name with the address of each of its containers.
    dns_sd_configs: [{names: [worker], type: A, port: 9400, refresh_interval: 5s}]
  - job_name: gateway
    dns_sd_configs: [{names: [gateway], type: A, port: 9400, refresh_interval: 5s}]
  - job_name: monitor
    static_configs: [{targets: ["monitor:9400"]}]
