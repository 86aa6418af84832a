# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: models.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: Model
    plural: models
    singular: model
    shortNames:
      - mdl
    categories:
      - apwa
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - name: Ready
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].status
        - name: Status
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].reason
        - name: Model
          type: string
          jsonPath: .spec.model
        - name: URL
          type: string
          jsonPath: .spec.baseURL
          priority: 1
        - name: Age
          type: date
          jsonPath: .metadata.creationTimestamp
        - name: Message
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].message
          priority: 1
      schema:
        openAPIV3Schema:
          type: object
          description: An OpenAI-compatible endpoint, with its key, parameters, limits and prices.
          required:
            - spec
          properties:
            spec:
              description: What is wanted.
              type: object
              required:
                - baseURL
                - model
              properties:
                baseURL:
                  type: string
                  maxLength: 2048
                  pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                  description: The OpenAI-compatible endpoint, up to but not including /chat/completions.
                model:
                  type: string
                  minLength: 1
                  maxLength: 256
                  description: The model's id at that endpoint.
                apiKeySecretRef:
                  description: The key, sent as a bearer token.
                  type: object
                  required:
                    - name
                    - key
                  properties:
                    name:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      description: The Secret, in the same namespace.
                    key:
                      type: string
                      minLength: 1
                      maxLength: 253
                      description: The key within the Secret.
                    optional:
                      description: Go on without the value if the Secret or key is missing.
                      type: boolean
                parameters:
                  description: Request fields such as temperature and max_tokens, sent as written.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                structuredOutput:
                  default: Schema
                  description: "What response_format asks for: the schema, any JSON, or nothing. The prompt always shows the schema."
                  type: string
                  enum:
                    - Schema
                    - JSON
                    - Prompt
                contextWindow:
                  description: The tokens that prompt and answer may fill. Longer prompts are not sent.
                  type: integer
                  minimum: 1
                limits:
                  description: Ceilings that hold across all workers.
                  default: {}
                  type: object
                  properties:
                    concurrency:
                      description: "The most calls in flight. Default: 64, and up to 1,024 while answers do not slow down."
                      type: integer
                      minimum: 1
                      maximum: 65536
                    requestsPerMinute:
                      description: The most calls started in a minute.
                      type: integer
                      minimum: 1
                    tokensPerMinute:
                      description: The most tokens in a minute.
                      type: integer
                      minimum: 1
                hedgePercent:
                  description: Send the slowest calls again, up to this share of all calls, and take the first answer.
                  type: integer
                  minimum: 1
                  maximum: 10
                pricing:
                  description: Prices, in any one currency. A cost budget needs them.
                  type: object
                  required:
                    - input
                    - output
                  properties:
                    input:
                      type: number
                      minimum: 0
                      description: The price of a million prompt tokens.
                    output:
                      type: number
                      minimum: 0
                      description: The price of a million answer tokens, reasoning included.
                    cachedInput:
                      description: "The price of a million cached prompt tokens. Default: input."
                      type: number
                      minimum: 0
                    cacheWrite:
                      description: "The price of a million prompt tokens that are written to the provider's cache. Default: 1.25 times input."
                      type: number
                      minimum: 0
                caBundle:
                  description: PEM certificates to trust for the endpoint and its proxy, in place of the system's.
                  type: string
                  maxLength: 65536
                  pattern: -----BEGIN CERTIFICATE-----
                proxyURL:
                  description: An HTTP proxy through which to reach the endpoint. Pods may then reach only it.
                  type: string
                  maxLength: 2048
                  pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                network:
                  type: object
                  description: What pods may reach besides the destination that the URL itself opens.
                  properties:
                    egress:
                      description: Further destinations to allow.
                      maxItems: 32
                      type: array
                      items:
                        type: object
                        required:
                          - ports
                        x-kubernetes-validations:
                          - rule: "[has(self.cidr), has(self.namespaceName)].filter(set, set).size() == 1"
                            message: set exactly one of cidr, namespaceName
                          - rule: "!has(self.podLabels) || has(self.namespaceName)"
                            message: podLabels needs namespaceName
                        properties:
                          cidr:
                            description: An address range, such as 10.2.0.0/16.
                            type: string
                            maxLength: 64
                          namespaceName:
                            description: The pods of this namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          podLabels:
                            description: Only the pods of that namespace with these labels.
                            type: object
                            additionalProperties:
                              type: string
                          ports:
                            minItems: 1
                            maxItems: 32
                            type: array
                            description: TCP ports.
                            items:
                              type: integer
                              minimum: 1
                              maximum: 65535
            status:
              description: What the operator has seen.
              default:
                observedGeneration: -1
              type: object
              properties:
                observedGeneration:
                  description: The generation that the operator last acted on.
                  type: integer
                conditions:
                  description: The state, as kstatus reads it.
                  type: array
                  items:
                    type: object
                    required:
                      - type
                      - status
                      - reason
                      - message
                      - lastTransitionTime
                    properties:
                      type:
                        type: string
                        description: Ready, Reconciling, Stalled or one particular to the kind.
                      status:
                        type: string
                        enum:
                          - "True"
                          - "False"
                          - Unknown
                        description: Whether the condition holds.
                      reason:
                        type: string
                        description: The cause, as one word.
                      message:
                        type: string
                        description: What happened and what to do next.
                      observedGeneration:
                        description: The generation that the condition speaks of.
                        type: integer
                      lastTransitionTime:
                        type: string
                        description: When the status last changed.
