# Two pods of two ranks, each with one endpoint for its ranks. Needs Kubernetes 1.30 or later.
apiVersion: v1
kind: Service
metadata:
  # Gives pod 0 the address train-0.train.
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        trainstat: enabled # what the PodMonitor selects
    spec:
      subdomain: train
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      shareProcessNamespace: true # lets the sidecar learn which signal killed a rank
      terminationGracePeriodSeconds: 60
      securityContext:
        # The ranks and the sidecar find each other by user, port and TRAINSTAT_DIR.
        runAsUser: 10001
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: trainstat
          image: trainstat
          imagePullPolicy: IfNotPresent
          restartPolicy: Always # a sidecar: it starts before the ranks and stops after them
          args: [serve]
          env:
            - {name: TRAINSTAT_DIR, value: /run/trainstat}
            - {name: TRAINSTAT_HOST, value: 0.0.0.0}
          ports:
            - {name: trainstat, containerPort: 23640}
          # No start-up probe: training must not wait for its monitoring.
          lifecycle:
            preStop:
              sleep: {seconds: 35} # two more scrapes, which see how the ranks ended
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: trainstat, mountPath: /run/trainstat}
      containers:
        - name: train
          image: trainstat-torch
          imagePullPolicy: IfNotPresent
          command:
            - trainstat
            - run
            - --
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --master-port=29500
            - /examples/train.py # has no trainstat in it
            - --epochs=1000
          env:
            - {name: TRAINSTAT_DIR, value: /run/trainstat}
            - {name: TRAINSTAT_HOST, value: 0.0.0.0}
            - name: TRAINSTAT_RUN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: TRAINSTAT_NODE_NAME # or `host` would be the pod
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: trainstat, mountPath: /run/trainstat}
      volumes:
        - name: trainstat
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
