services:
  main:
    network_mode: none # the model's commands reach nothing
    stop_grace_period: 0s # Docker would wait ten seconds at the end of each episode
