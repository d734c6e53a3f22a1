apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tandem-coordinator
spec:
  serviceName: tandem-cluster
  replicas: 1
  # A coordinator that waits for workers is not ready, which must not hold up its replacement.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: tandem, role: coordinator }
  template:
    metadata:
      labels: { app: tandem, role: coordinator }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Open answers get 25 s to end.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coordinator
          image: tandem:0.1.0
          args: [serve, $(MODEL), --devices, none, --host, 0.0.0.0, --cluster, "0.0.0.0:7070"]
          envFrom:
            - secretRef: { name: tandem }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: control, containerPort: 7070 }
            - { name: links, containerPort: 7070, protocol: UDP }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 15
          # /health is 503 while workers are missing, which a restart would not cure. This port opens once the model
          # has been downloaded, for which there are four hours.
          startupProbe:
            tcpSocket: { port: control }
            periodSeconds: 2
            failureThreshold: 7200
          livenessProbe:
            tcpSocket: { port: control }
          resources:
            requests: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
# For workers. They join before the coordinator is ready, and it must see their own addresses.
apiVersion: v1
kind: Service
metadata:
  name: tandem-cluster
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: tandem, role: coordinator }
  ports:
    - { name: control, port: 7070 }
    - { name: links, port: 7070, protocol: UDP }
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: tandem
spec:
  selector: { app: tandem, role: coordinator }
  ports:
    - { name: http, port: 8080 }
