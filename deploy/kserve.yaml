# Needs your image, your storageUri and the Secret `inferry`. See docs/deploying.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: inferry
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: inferry, autoSelect: true}
    # For an InferenceService that names this runtime, on an image with the extra.
    - {name: sklearn}
    - {name: xgboost}
    - {name: lightgbm}
    - {name: onnx}
  protocolVersions: [v2, v1]
  containers:
    - name: kserve-container
      image: registry.example.com/inferry:replace-me
      # A model is named after its folder, so a link gives it the InferenceService's name. The link's parent is
      # served, or a lone forest.joblib would be named forest. KServe adds an InferenceService's args to these.
      command:
        - sh
        - -ec
        - |
          mkdir -p /tmp/served
          ln -sfn /mnt/models "/tmp/served/{{.Name}}"
          exec inferry serve /tmp/served "$@"
        - sh
      args:
        - --http-port=8080
        - --grpc-port=8080
        # Jobs are off, since a pod's own disk would lose those that it had accepted. See docs/deploying.md.
        - --max-jobs-mb=0
        - --grace-s=10
        # Twice timeout_s, and 30 s for close().
        - --exit-timeout-secs=150
      ports:
        - {containerPort: 8080, protocol: TCP}
      # Longer than load_timeout_s.
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 330
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      # Patient, since a large JSON body holds probes up for seconds.
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: inferry-home, mountPath: /var/lib/inferry}
        - {name: inferry-tmp, mountPath: /tmp}
  volumes:
    - {name: inferry-home, emptyDir: {}}
    - {name: inferry-tmp, emptyDir: {}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: churn
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    # A ServingRuntime has no place for the pod's own settings, so each InferenceService repeats them.
    enableServiceLinks: false
    # More than --grace-s and --exit-timeout-secs together.
    terminationGracePeriodSeconds: 170
    securityContext:
      seccompProfile: {type: RuntimeDefault}
    model:
      modelFormat: {name: inferry}
      runtime: inferry
      protocolVersion: v2
      storageUri: pvc://inferry-models/churn
      env:
        # The image listens on every address, so the server does not start without it.
        - name: INFERRY_API_KEY
          valueFrom:
            secretKeyRef: {name: inferry, key: api-key}
