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
        - name: Tokens
          type: integer
          jsonPath: .status.usage.tokens
          priority: 1
        - name: Cost
          type: number
          jsonPath: .status.usage.cost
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
          description: A model at a provider's endpoint, with its key, parameters, limits and prices.
          required:
            - spec
          properties:
            spec:
              description: The desired state.
              type: object
              required:
                - baseURL
                - model
              x-kubernetes-validations:
                - rule: "!has(self.budget) || !has(self.budget.cost) || has(self.pricing)"
                  message: budget.cost needs pricing
              properties:
                baseURL:
                  type: string
                  maxLength: 2048
                  pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                  description: The endpoint, up to but not including /chat/completions, /responses, /messages or /embeddings.
                model:
                  type: string
                  minLength: 1
                  maxLength: 256
                  description: The model's id at that endpoint.
                protocol:
                  description: "The endpoint's wire protocol. Default: ChatCompletions."
                  type: string
                  enum:
                    - ChatCompletions
                    - Responses
                    - AnthropicMessages
                    - Embeddings
                apiKeySecretRef:
                  description: The API key, sent as a bearer token, or as x-api-key with AnthropicMessages.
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
                      description: Continue without the value if the Secret or key is missing.
                      type: boolean
                headers:
                  description: HTTP headers for every request. They replace default headers of the same name.
                  maxItems: 32
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name.lowerAscii() == b.name.lowerAscii()))
                      message: names must be unique, in any letter case
                  items:
                    type: object
                    required:
                      - name
                    x-kubernetes-validations:
                      - rule: "[has(self.value), has(self.secretKeyRef)].filter(set, set).size() == 1"
                        message: set exactly one of value, secretKeyRef
                      - rule: '!(self.name.lowerAscii() in ["accept-encoding","connection","content-encoding","content-length","content-type","expect","host","keep-alive","transfer-encoding","upgrade"])'
                        message: name cannot be one of accept-encoding, connection, content-encoding, content-length, content-type, expect, host, keep-alive, transfer-encoding, upgrade
                    properties:
                      name:
                        type: string
                        maxLength: 128
                        pattern: ^[-A-Za-z0-9_.]+$
                        description: The header's name.
                      value:
                        description: The header's value.
                        type: string
                        maxLength: 8192
                        pattern: ^[ -~]*$
                      secretKeyRef:
                        description: The header's whole value, from a Secret.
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
                            description: Continue without the value if the Secret or key is missing.
                            type: boolean
                parameters:
                  description: Request fields such as temperature and max_tokens. Common ChatCompletions names work on every protocol.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                structuredOutput:
                  default: Schema
                  description: "The output format to request: the schema, any JSON, or none. SchemaOnly also omits the schema from the prompt, as Schema does for OpenAI, Azure and Anthropic."
                  type: string
                  enum:
                    - Schema
                    - SchemaOnly
                    - JSON
                    - Prompt
                contextWindow:
                  description: The maximum tokens of the prompt and completion, combined. Longer prompts are not sent.
                  type: integer
                  minimum: 1
                limits:
                  description: Concurrency and rate limits, enforced across all jobs and served graphs.
                  default: {}
                  type: object
                  properties:
                    concurrency:
                      description: "The maximum requests in flight. Default: 64, rising to 1,024 while latency does not increase."
                      type: integer
                      minimum: 1
                      maximum: 65536
                    requestsPerMinute:
                      description: The maximum requests started per minute.
                      type: integer
                      minimum: 1
                    tokensPerMinute:
                      description: The maximum tokens per minute.
                      type: integer
                      minimum: 1
                hedgePercent:
                  description: Duplicate the slowest requests, up to this percentage of all requests, and use the first response.
                  type: integer
                  minimum: 1
                  maximum: 10
                pricing:
                  description: Token prices, in any one currency. Required for a cost budget.
                  type: object
                  required:
                    - input
                    - output
                  properties:
                    input:
                      type: number
                      minimum: 0
                      description: The price per million input tokens.
                    output:
                      type: number
                      minimum: 0
                      description: The price per million output tokens, including reasoning tokens.
                    cachedInput:
                      description: "The price per million cached input tokens. Default: input."
                      type: number
                      minimum: 0
                    cacheWrite:
                      description: "The price per million input tokens written to the provider's cache. Default: 1.25 times input."
                      type: number
                      minimum: 0
                    batchDiscount:
                      description: "The fraction of the price that is deducted for Batch and Flex responses. Default: 0.5."
                      type: number
                      minimum: 0
                      maximum: 1
                budget:
                  description: The maximum spend per period of all jobs and graphs that use this Model.
                  type: object
                  required:
                    - period
                  x-kubernetes-validations:
                    - rule: has(self.tokens) || has(self.cost)
                      message: set tokens or cost
                  properties:
                    tokens:
                      description: The maximum input and output tokens per period, combined.
                      type: integer
                      minimum: 0
                    cost:
                      description: The maximum cost per period, in the currency of pricing.
                      type: number
                      minimum: 0
                    period:
                      type: string
                      enum:
                        - Day
                        - Month
                      description: The calendar period, in UTC.
                caBundle:
                  description: PEM certificates to trust for the endpoint and its proxy, replacing the system's certificates.
                  type: string
                  maxLength: 65536
                  pattern: -----BEGIN CERTIFICATE-----
                proxyURL:
                  description: An HTTP proxy for the endpoint. Pods may then connect only to the proxy.
                  type: string
                  maxLength: 2048
                  pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                network:
                  type: object
                  description: The destinations that pods may connect to, in addition to the URL's own host.
                  properties:
                    egress:
                      description: Additional destinations to allow.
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
                            description: An IP address range, such as 10.2.0.0/16.
                            type: string
                            maxLength: 64
                          namespaceName:
                            description: Allow the pods of this namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          podLabels:
                            description: Allow only the pods in namespaceName that have these labels.
                            type: object
                            additionalProperties:
                              type: string
                          ports:
                            minItems: 1
                            maxItems: 32
                            type: array
                            description: The TCP ports to allow.
                            items:
                              type: integer
                              minimum: 1
                              maximum: 65535
                allowAnonymousServing:
                  description: Lets a WorkflowGraph serve this Model to other namespaces with serve.anonymous.
                  type: boolean
            status:
              description: What the operator has seen.
              default:
                observedGeneration: -1
              type: object
              properties:
                observedGeneration:
                  description: The generation that the operator last reconciled.
                  type: integer
                conditions:
                  description: The object's conditions, compatible with kstatus.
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
                        description: Ready, Reconciling, Stalled, or a type specific to the kind.
                      status:
                        type: string
                        enum:
                          - "True"
                          - "False"
                          - Unknown
                        description: The status of the condition.
                      reason:
                        type: string
                        description: The cause, as a CamelCase identifier.
                      message:
                        type: string
                        description: What happened and what to do next.
                      observedGeneration:
                        description: The generation that the condition describes.
                        type: integer
                      lastTransitionTime:
                        type: string
                        description: The time at which the condition's status last changed.
                usage:
                  description: The current period's spend against spec.budget.
                  type: object
                  required:
                    - periodStart
                    - periodEnd
                    - tokens
                    - cost
                    - unconfirmed
                  properties:
                    periodStart:
                      type: string
                      description: The start of the current period.
                    periodEnd:
                      type: string
                      description: The start of the next period.
                    tokens:
                      type: integer
                      minimum: 0
                      description: The input and output tokens, including unconfirmed ones.
                    cost:
                      type: number
                      description: The cost, including the unconfirmed cost.
                    unconfirmed:
                      type: object
                      required:
                        - tokens
                        - cost
                      description: The worst-case usage of requests that reported none, and of pods that exited without a report.
                      properties:
                        tokens:
                          type: integer
                          minimum: 0
                          description: The worst-case token count.
                        cost:
                          type: number
                          description: The worst-case cost.
