# Run by `make test`. All is well for half an hour, apart from a bad minute and one conflict. Then everything is wrong.
rule_files: [alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'holdfast_address_ready{address="192.0.2.64", pool="lan"}', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_leader', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_agent_alive{node="n1"}', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_address_problem{address="192.0.2.64", condition="Protected", reason="NoStandby"}', values: _x10 1 stale _x18 1x30}
  - {series: 'holdfast_services_waiting', values: 0x9 1 0x19 1x30}
  - {series: 'holdfast_pool_size{pool="lan"}', values: 20x60}
  - {series: 'holdfast_pool_size{pool="egress"}', values: 0x60}
  - {series: 'holdfast_pool_free{pool="egress"}', values: 0x60}
  - {series: 'holdfast_pool_free{pool="lan"}', values: 10x9 1 10x19 1x30}
  - {series: 'holdfast_pool_full{pool="small"}', values: 0x9 1 0x19 1x30}
  - {series: 'holdfast_address_recent_takeovers{address="192.0.2.64"}', values: _x10 2x9 stale _x9 5x30}
  - {series: 'holdfast_moves_held', values: 0x9 1 0x19 1x30}
  - {series: 'holdfast_pool_ready{pool="lan"}', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_backend_healthy{backend="192.0.2.1:6443"}', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_bgp_established{node="n1", peer="tor"}', values: 1x9 0 1x19 0x30}
  - {series: 'holdfast_address_duplicated{address="192.0.2.64", mac="02:00:00:00:00:fe"}', values: _x10 1 stale _x18 1x30}
  - {series: holdfast_conflicts_total, values: 0x9 1x20 2+1x30}
  promql_expr_test:
  - {eval_time: 10m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
  - {eval_time: 11m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
  - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
  - {eval_time: 29m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
  - eval_time: 55m
    expr: count by (alertname) (ALERTS{alertstate="firing"})
    exp_samples:
    - {labels: '{alertname="HoldfastAddressDown"}', value: 1}
    - {labels: '{alertname="HoldfastNoLeader"}', value: 1}
    - {labels: '{alertname="HoldfastAgentSilent"}', value: 1}
    - {labels: '{alertname="HoldfastAddressesUnprotected"}', value: 1}
    - {labels: '{alertname="HoldfastServicesWaiting"}', value: 1}
    - {labels: '{alertname="HoldfastPoolNearlyFull"}', value: 1}
    - {labels: '{alertname="HoldfastPoolNotReady"}', value: 1}
    - {labels: '{alertname="HoldfastConflicts"}', value: 1}
    - {labels: '{alertname="HoldfastDuplicateAddress"}', value: 1}
    - {labels: '{alertname="HoldfastApiServerOut"}', value: 1}
    - {labels: '{alertname="HoldfastBgpSessionDown"}', value: 1}
    - {labels: '{alertname="HoldfastPoolFull"}', value: 1}
    - {labels: '{alertname="HoldfastAddressFlapping"}', value: 1}
    - {labels: '{alertname="HoldfastMovesHeld"}', value: 1}
