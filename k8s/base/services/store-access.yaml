# Store credentials, for transfer and verifier alone. Without either Secret, boto3 looks to the
# service account.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: service
          env:
            - {name: TESFERRY_KEYS_FILE, value: /etc/tesferry/keys/config.yaml}
            - {name: AWS_CONFIG_FILE, value: /aws/config}
            - {name: AWS_SHARED_CREDENTIALS_FILE, value: /aws/credentials}
          volumeMounts:
            - {name: keys, mountPath: /etc/tesferry/keys}
            - {name: aws, mountPath: /aws}
      volumes:
        - name: keys
          secret: {secretName: tesferry-keys, optional: true}
        - name: aws
          secret: {secretName: aws-secret, optional: true}
