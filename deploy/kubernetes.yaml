# Needs your image, the Secret `inferry` and the claim `inferry-models`. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry
spec:
  replicas: 2
  progressDeadlineSeconds: 900
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: inferry}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferry}
      annotations:
        # The scrape job must send the API key.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # Or a Service named inferry-metrics sets INFERRY_METRICS_PORT=tcp://..., which stops the start.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than --grace-s and --exit-timeout-secs together.
      terminationGracePeriodSeconds: 170
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: inferry
          image: registry.example.com/inferry:replace-me
          args:
            - serve
            - /models
            - --http-port=8000
            - --grpc-port=8001
            # Jobs are off, since a pod's own disk would lose those that it had accepted. See docs/deploying.md.
            - --max-jobs-mb=0
            # A pod that is stopping keeps serving for this long, until the Service has stopped sending to it.
            - --grace-s=10
            # Twice timeout_s, and 30 s for close().
            - --exit-timeout-secs=150
          env:
            # The image listens on every address, so the server does not start without it.
            - name: INFERRY_API_KEY
              valueFrom:
                secretKeyRef: {name: inferry, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # Longer than load_timeout_s.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 330
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Patient, since a large JSON body holds probes up for seconds.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: home, mountPath: /var/lib/inferry}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: inferry-models, readOnly: true}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: inferry
spec:
  selector: {app.kubernetes.io/name: inferry}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
