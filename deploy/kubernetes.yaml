# A worker built on config.Open. It needs your image, and a Secret:
#
#   kubectl create secret generic orders-worker --from-literal=broker=amqps://... --from-literal=store=postgres://...
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-worker
data:
  settle.yaml: |
    broker: ${file:secrets/broker}
    store: ${file:secrets/store}
    listen: ":9464"
    grace: 25s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: orders-worker}
  template:
    metadata:
      labels: {app: orders-worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The grace period, 5 s to settle and release, and 15 s to close the connections.
      terminationGracePeriodSeconds: 45
      containers:
        - name: worker
          image: example.com/orders-worker:1.0.0
          env:
            - {name: SETTLE_CONFIG, value: /etc/settle/settle.yaml}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: settle, mountPath: /etc/settle, readOnly: true}
      volumes:
        - name: settle
          projected:
            sources:
              - configMap: {name: orders-worker}
              - secret:
                  name: orders-worker
                  items:
                    - {key: broker, path: secrets/broker}
                    - {key: store, path: secrets/store}
