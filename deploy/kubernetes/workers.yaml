# Workers have no probes: the coordinator watches each of them, and plans round one that is silent.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tandem-worker
spec:
  serviceName: tandem-cluster
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: tandem, role: worker }
  template:
    metadata:
      labels: { app: tandem, role: worker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: tandem:0.1.0
          args: [worker, --join, "tandem-cluster:7070", --devices, "cuda:0", --cache-size, 40GiB]
          env:
            - name: TANDEM_TOKEN
              valueFrom:
                secretKeyRef: { name: tandem, key: TANDEM_TOKEN }
          resources:
            requests: { cpu: "2", memory: 4Gi, nvidia.com/gpu: 1 }
            limits: { nvidia.com/gpu: 1 }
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
          requests: { storage: 50Gi }
