# For a running Ray cluster: serve deploy deploy/ray.yaml
# Every node needs inferry[ray] and the repository. Both ports are open to the network, so start each node with
# INFERRY_API_KEY set, or the replicas refuse to start.
# Ray's gRPC proxy listens on every interface, whatever the host below.
# A node's proxy fills that node's replicas first. Spread the callers over the nodes, or else start each node with
# RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING=0.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 8001
  grpc_servicer_functions: [inferry.ray.add_grpc_service]
applications:
  - name: inferry
    route_prefix: /
    import_path: inferry.ray:application
    args:
      repository: /models
      min_replicas: 1
      max_replicas: 4
      target_ongoing_requests: 32
      num_cpus: 1
