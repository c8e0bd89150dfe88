# Prometheus alert rules. Replicas of the operator report the same things, so each rule takes the best or the sum.
# A reason that may change while an alert is pending is looked up for its summary. As a label it would restart the wait.
groups:
- name: holdfast
  rules:
  - alert: HoldfastAddressDown
    expr: max by (address, pool, service_namespace, service_name) (holdfast_address_ready) == 0
    for: 1m
    labels: {severity: critical}
    annotations: {summary: "Clients of {{ $labels.address }} are not served ({{ with printf `holdfast_address_problem{condition='Ready',address=%q}` $labels.address | query }}{{ . | first | label `reason` }}{{ end }}). Run: kubectl holdfast explain {{ $labels.address }}"}
  - alert: HoldfastNoLeader
    expr: absent(holdfast_leader == 1)
    for: 2m
    labels: {severity: critical}
    annotations: {summary: "No operator leads, so nothing is allocated. See its pods in holdfast-system."}
  - alert: HoldfastAgentSilent
    expr: max by (node) (holdfast_agent_alive) == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The agent on {{ $labels.node }} is not heard from. See its pod."}
  - alert: HoldfastAddressesUnprotected
    expr: max by (address, pool, service_namespace, service_name, reason) (holdfast_address_problem{condition="Protected"})
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.address }} cannot fail over quickly ({{ $labels.reason }}). Run: kubectl holdfast explain {{ $labels.address }}"}
  - alert: HoldfastServicesWaiting
    expr: max(holdfast_services_waiting) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "{{ $value }} Services wait for an address. Reasons: {{ range query `count by (reason) (holdfast_service_problem)` }}{{ .Labels.reason }}. {{ end }}Run: kubectl holdfast doctor"}
  - alert: HoldfastPoolNearlyFull
    expr: max by (pool) (holdfast_pool_free <= holdfast_pool_size / 10 and holdfast_pool_size >= 10)
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Pool {{ $labels.pool }} is nine tenths full. Add addresses to it."}
  - alert: HoldfastPoolFull
    expr: max by (pool) (holdfast_pool_full) == 1
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Pool {{ $labels.pool }} has no address left for a new Service. Add addresses to it."}
  - alert: HoldfastAddressFlapping
    expr: max by (address, service_namespace, service_name) (holdfast_address_recent_takeovers) >= 3
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.address }} has failed over {{ $value }} times in ten minutes. Run: kubectl holdfast explain {{ $labels.address }}"}
  - alert: HoldfastMovesHeld
    expr: max(holdfast_moves_held) == 1
    for: 90s
    labels: {severity: warning}
    annotations: {summary: "Many nodes are not Ready or have silent agents, so moves are held. Check the API server."}
  - alert: HoldfastPoolNotReady
    expr: max by (pool) (holdfast_pool_ready) == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "Part of pool {{ $labels.pool }} cannot be used ({{ with printf `holdfast_pool_problem{pool=%q}` $labels.pool | query }}{{ . | first | label `reason` }}{{ end }}). Run: kubectl holdfast explain pool/{{ $labels.pool }}"}
  - alert: HoldfastConflicts
    expr: sum(increase(holdfast_conflicts_total[10m])) > 0 and sum(increase(holdfast_conflicts_total[10m] offset 10m)) > 0
    labels: {severity: warning}
    annotations: {summary: "Two nodes keep ending up with one address. Look for a link that loses frames."}
  - alert: HoldfastDuplicateAddress
    expr: max by (address, mac) (holdfast_address_duplicated) == 1
    for: 1m
    labels: {severity: critical}
    annotations: {summary: "The host {{ $labels.mac }} uses {{ $labels.address }} too, and gets some of its clients. Remove the address there."}
  - alert: HoldfastApiServerOut
    expr: max by (backend) (holdfast_backend_healthy) == 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The API server {{ $labels.backend }} is not ready, and gets no connections."}
  - alert: HoldfastBgpSessionDown
    expr: max by (node, peer) (holdfast_bgp_established) == 0
    for: 2m
    labels: {severity: warning}
    annotations: {summary: "{{ $labels.node }} has no session with {{ $labels.peer }}. See the BgpPeer's condition."}
