# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workflowgraphs.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: WorkflowGraph
    plural: workflowgraphs
    singular: workflowgraph
    shortNames:
      - wg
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
        - name: Serving
          type: string
          jsonPath: .status.serving
        - name: Before (ms)
          type: integer
          jsonPath: .status.optimization.before.p50Ms
        - name: After (ms)
          type: integer
          jsonPath: .status.optimization.after.p50Ms
        - name: URL
          type: string
          jsonPath: .status.url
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
          description: A DAG of agent calls, served as an OpenAI-compatible endpoint and optimized for a shorter critical path.
          required:
            - spec
          properties:
            spec:
              description: The desired state.
              type: object
              required:
                - model
                - agents
                - exit
              x-kubernetes-validations:
                - rule: "!has(self.optimize) || !self.optimize.generate || size(self.nodes) == 0"
                  message: optimize.generate needs a graph without nodes
              properties:
                model:
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                  description: The default Model of the agents.
                agents:
                  minItems: 1
                  maxItems: 32
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  description: The agents that nodes can run.
                  items:
                    type: object
                    required:
                      - name
                      - system
                    properties:
                      name:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The agent's name, which nodes refer to.
                      system:
                        type: string
                        minLength: 1
                        maxLength: 65536
                        description: The agent's system prompt, as plain text.
                      model:
                        description: "The agent's Model. Default: spec.model."
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                nodes:
                  default: []
                  description: The nodes that run before the exit.
                  maxItems: 32
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  items:
                    type: object
                    required:
                      - name
                      - agent
                    properties:
                      name:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The node's name, which other nodes list in `after`.
                      agent:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The agent that the node runs.
                      after:
                        description: The nodes whose outputs this node receives, in addition to the query.
                        maxItems: 32
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      pinned:
                        description: Optimization keeps this node, and keeps its order relative to the other pinned nodes.
                        type: boolean
                exit:
                  type: object
                  required:
                    - agent
                  description: The final node, which generates the graph's output.
                  properties:
                    agent:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      description: The agent that generates the final output.
                    after:
                      description: "The nodes whose outputs the exit receives. Default: the nodes with no successor."
                      maxItems: 32
                      type: array
                      items:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                executors:
                  description: "The maximum concurrent model requests of one query. Default: no limit."
                  type: integer
                  minimum: 1
                retries:
                  default: 2
                  description: The maximum retries after a failed model request.
                  type: integer
                  minimum: 0
                  maximum: 20
                timeout:
                  default: 10m
                  description: The timeout of one model request.
                  type: string
                  maxLength: 32
                  pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                serve:
                  description: The OpenAI-compatible endpoint.
                  default: {}
                  type: object
                  properties:
                    replicas:
                      default: 1
                      description: The number of serving pods. With 0 there is no endpoint.
                      type: integer
                      minimum: 0
                      maximum: 64
                    apiKeySecretRef:
                      description: "The API key that clients must send. Default: a generated key."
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
                    anonymous:
                      default: false
                      description: Accept requests without an API key.
                      type: boolean
                    concurrency:
                      default: 64
                      description: The maximum concurrent queries per pod. The same number may be queued; further queries get HTTP 429.
                      type: integer
                      minimum: 1
                      maximum: 10000
                    clientNamespaces:
                      default: []
                      description: Other namespaces whose pods may connect.
                      maxItems: 32
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    tls:
                      description: Also serve HTTPS, at status.tlsURL. A renewed certificate is loaded without a restart.
                      type: object
                      required:
                        - secretName
                      properties:
                        secretName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A Secret with the keys tls.crt and tls.key, in PEM.
                optimize:
                  description: Search for a faster graph. Without it, the graph is served as written.
                  type: object
                  required:
                    - table
                    - query
                    - score
                    - budget
                  properties:
                    table:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      description: The DataTable of questions.
                    query:
                      type: string
                      minLength: 1
                      maxLength: 16384
                      description: The query, a Liquid template over the row's columns.
                    score:
                      type: object
                      x-kubernetes-validations:
                        - rule: "[has(self.match), has(self.judge), has(self.template)].filter(set, set).size() == 1"
                          message: set exactly one of match, judge, template
                        - rule: "has(self.template) ? has(self.pass) : has(self.expected)"
                          message: template needs pass; match and judge need expected
                      description: How each output is scored.
                      properties:
                        match:
                          description: "Compare with `expected`: the whole text, the last number, the chosen letter, a substring, or token F1."
                          type: string
                          enum:
                            - exact
                            - number
                            - choice
                            - contains
                            - f1
                        judge:
                          description: A Model that judges whether the output agrees with `expected`.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        template:
                          description: A SubtaskTemplate, such as a tool call, that receives the row and `response`.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        expected:
                          description: The expected output, a Liquid template over the row's columns.
                          type: string
                          minLength: 1
                          maxLength: 16384
                        pass:
                          description: "With `template`: a Liquid condition over the row and `output`, the template's output."
                          type: string
                          minLength: 1
                          maxLength: 16384
                    budget:
                      type: object
                      description: The maximum spend of one optimization. It determines the size of the search.
                      properties:
                        tokens:
                          description: The maximum input and output tokens, combined.
                          type: integer
                          minimum: 0
                        cost:
                          description: The maximum cost, in the currency of the Models' pricing.
                          type: number
                          minimum: 0
                    generate:
                      default: false
                      description: Generate the workflow from the agents. Requires an empty `nodes`.
                      type: boolean
                    maxQualityDrop:
                      default: 0.02
                      description: The score loss that the final test must rule out. A significantly worse graph never passes.
                      type: number
                      minimum: 0.001
                      maximum: 0.5
                    promotion:
                      default: Automatic
                      description: When a graph that passed the test is served. Never always serves the original.
                      type: string
                      enum:
                        - Automatic
                        - Approval
                        - Never
                    runId:
                      description: Change it to start a new optimization. Cached responses are reused.
                      type: string
                      maxLength: 63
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
                url:
                  description: The base URL for an OpenAI client.
                  type: string
                tlsURL:
                  description: The https base URL, if spec.serve.tls is set.
                  type: string
                keySecret:
                  description: The Secret with the API key that clients must send.
                  type: string
                serving:
                  description: The graph that currently serves queries.
                  type: string
                  enum:
                    - Original
                    - Optimized
                run:
                  description: The id of the current optimization.
                  type: string
                inputsHash:
                  description: A hash of the questions, templates and Models in the optimization's snapshot.
                  type: string
                progress:
                  type: object
                  required:
                    - expanded
                    - succeeded
                    - failed
                    - pending
                    - reused
                    - skipped
                    - total
                    - steps
                    - usage
                    - unconfirmed
                    - retries
                    - throttled
                  description: The run's progress.
                  properties:
                    expanded:
                      type: integer
                      minimum: 0
                      description: "Subtasks known so far: succeeded + failed + pending."
                    succeeded:
                      type: integer
                      minimum: 0
                      description: Subtasks with a committed output.
                    failed:
                      type: integer
                      minimum: 0
                      description: Subtasks that ended as an error row.
                    pending:
                      type: integer
                      minimum: 0
                      description: Subtasks that are waiting or running.
                    reused:
                      type: integer
                      minimum: 0
                      description: Succeeded subtasks that reused an earlier response at no cost.
                    skipped:
                      type: integer
                      minimum: 0
                      description: Failed input rows that were skipped.
                    total:
                      type: integer
                      minimum: 0
                      description: The expected total number of subtasks. It can change as steps finish.
                    steps:
                      type: array
                      description: The counts and usage by step.
                      items:
                        type: object
                        required:
                          - expanded
                          - succeeded
                          - failed
                          - pending
                          - reused
                          - skipped
                          - total
                          - name
                        properties:
                          expanded:
                            type: integer
                            minimum: 0
                            description: "Subtasks known so far: succeeded + failed + pending."
                          succeeded:
                            type: integer
                            minimum: 0
                            description: Subtasks with a committed output.
                          failed:
                            type: integer
                            minimum: 0
                            description: Subtasks that ended as an error row.
                          pending:
                            type: integer
                            minimum: 0
                            description: Subtasks that are waiting or running.
                          reused:
                            type: integer
                            minimum: 0
                            description: Succeeded subtasks that reused an earlier response at no cost.
                          skipped:
                            type: integer
                            minimum: 0
                            description: Failed input rows that were skipped.
                          total:
                            type: integer
                            minimum: 0
                            description: The expected total number of subtasks. It can change as steps finish.
                          name:
                            type: string
                            description: The step's name.
                          optimization:
                            type: object
                            required:
                              - outcome
                              - message
                              - unit
                            description: The state of a step with optimize.
                            properties:
                              outcome:
                                type: string
                                enum:
                                  - Testing
                                  - Passed
                                  - Reused
                                  - Drifted
                                  - Refused
                                  - NoSaving
                                  - TooFewRows
                                description: With Passed and Reused the cheaper plan runs, and otherwise the reference.
                              message:
                                type: string
                                description: The decision and its evidence.
                              plan:
                                description: The plan that passed the test.
                                type: string
                              planRows:
                                description: The subtasks whose output came from that plan.
                                type: integer
                                minimum: 0
                              trainingRows:
                                description: The rows on whose reference output the latest test trained a classifier.
                                type: integer
                                minimum: 0
                              unit:
                                type: string
                                enum:
                                  - Cost
                                  - Tokens
                                description: The unit of every price. It is Tokens if the reference has no pricing.
                              referencePrice:
                                description: The reference's measured price of 1,000 rows.
                                type: number
                              testPrice:
                                description: What this run's test or audit added to the bill.
                                type: number
                              saving:
                                description: This run's estimated saving against the reference, after testPrice. It can be negative.
                                type: number
                              candidates:
                                description: The plans of the latest test, cheapest first.
                                type: array
                                items:
                                  type: object
                                  required:
                                    - name
                                    - outcome
                                    - price
                                    - rows
                                  properties:
                                    name:
                                      type: string
                                      description: The plan, as MODEL/ROWS_PER_REQUEST, MODEL/classifier or MODEL/strict-classifier.
                                    outcome:
                                      type: string
                                      enum:
                                        - Passed
                                        - BelowTarget
                                        - LostClass
                                        - Inconclusive
                                        - NoSaving
                                        - NotTested
                                      description: The result of its test.
                                    price:
                                      type: number
                                      description: The price of 1,000 rows. It is measured if the plan was tested, and otherwise estimated.
                                    rows:
                                      type: integer
                                      minimum: 0
                                      description: The sampled rows on which it was compared with the reference.
                                    agreement:
                                      description: The share of those rows on which it agrees with the reference.
                                      type: number
                                    bound:
                                      description: The lower confidence bound on its agreement over all rows.
                                      type: number
                                    lostClass:
                                      description: A class that it misses more often than it matches.
                                      type: string
                                    failure:
                                      description: Its most frequent failure on the sampled rows.
                                      type: object
                                      required:
                                        - reason
                                        - count
                                      properties:
                                        reason:
                                          type: string
                                          description: The reason, as in an error row.
                                        count:
                                          type: integer
                                          minimum: 0
                                          description: The sampled rows that failed with it.
                              classes:
                                description: The agreement of up to 100 classes, lowest first, for the plan that passed or else the first tested.
                                type: array
                                items:
                                  type: object
                                  required:
                                    - name
                                    - rows
                                    - agreeing
                                  properties:
                                    name:
                                      type: string
                                      description: A field and one of the values that output.schema lists for it.
                                    rows:
                                      type: integer
                                      minimum: 0
                                      description: The sampled rows to which the reference gave this class.
                                    agreeing:
                                      type: integer
                                      minimum: 0
                                      description: How many of those rows the plan gave the same class.
                              audit:
                                description: The audit of a reused plan.
                                type: object
                                required:
                                  - newRows
                                  - rows
                                  - agreeing
                                properties:
                                  newRows:
                                    type: integer
                                    minimum: 0
                                    description: The subtasks that had no cached output.
                                  rows:
                                    type: integer
                                    minimum: 0
                                    description: How many of them were compared with the reference.
                                  agreeing:
                                    type: integer
                                    minimum: 0
                                    description: How many of those agree.
                          usage:
                            description: The step's part of usage, including failed attempts, helpers and graph nodes.
                            type: object
                            required:
                              - calls
                              - inputTokens
                              - outputTokens
                              - cost
                            properties:
                              calls:
                                type: integer
                                minimum: 0
                                description: Requests that the endpoint accepted, retries included.
                              inputTokens:
                                type: integer
                                minimum: 0
                                description: Input (prompt) tokens.
                              cachedInputTokens:
                                description: The input tokens that were read from the provider's prompt cache, if any.
                                type: integer
                                minimum: 0
                              outputTokens:
                                type: integer
                                minimum: 0
                                description: Output tokens, including reasoning tokens.
                              cost:
                                type: number
                                description: The cost of the tokens, for Models with pricing.
                          models:
                            description: The succeeded subtasks by Model, if the template has fallbackModels.
                            type: array
                            items:
                              type: object
                              required:
                                - name
                                - succeeded
                              properties:
                                name:
                                  type: string
                                  description: The Model's name.
                                succeeded:
                                  type: integer
                                  minimum: 0
                                  description: The succeeded subtasks whose output it produced, including reused ones.
                                lastFailure:
                                  description: Why a subtask last moved from this Model to a later one.
                                  type: object
                                  required:
                                    - reason
                                    - message
                                  properties:
                                    reason:
                                      type: string
                                      description: The cause, as a CamelCase identifier.
                                    message:
                                      type: string
                                      description: What happened.
                    models:
                      description: The usage by Model. The entries add up to usage and unconfirmed.
                      type: array
                      items:
                        type: object
                        required:
                          - usage
                          - unconfirmed
                        properties:
                          name:
                            description: The Model's name. Absent if it is unknown, as for the budget that a crashed manager had reserved.
                            type: string
                          usage:
                            type: object
                            required:
                              - calls
                              - inputTokens
                              - outputTokens
                              - cost
                            description: The Model's part of usage.
                            properties:
                              calls:
                                type: integer
                                minimum: 0
                                description: Requests that the endpoint accepted, retries included.
                              inputTokens:
                                type: integer
                                minimum: 0
                                description: Input (prompt) tokens.
                              cachedInputTokens:
                                description: The input tokens that were read from the provider's prompt cache, if any.
                                type: integer
                                minimum: 0
                              outputTokens:
                                type: integer
                                minimum: 0
                                description: Output tokens, including reasoning tokens.
                              cost:
                                type: number
                                description: The cost of the tokens, for Models with pricing.
                          unconfirmed:
                            type: object
                            required:
                              - tokens
                              - cost
                            description: The Model's part of unconfirmed.
                            properties:
                              tokens:
                                type: integer
                                minimum: 0
                                description: The worst-case token count.
                              cost:
                                type: number
                                description: The worst-case cost.
                    usage:
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      description: The run's usage so far.
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                    otherUsage:
                      description: The part of usage that is in neither steps nor manager, such as that of steps that a plan has dropped.
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                    unconfirmed:
                      type: object
                      required:
                        - tokens
                        - cost
                      description: The worst-case usage of requests that reported none. It counts against the budget.
                      properties:
                        tokens:
                          type: integer
                          minimum: 0
                          description: The worst-case token count.
                        cost:
                          type: number
                          description: The worst-case cost.
                    retries:
                      type: integer
                      minimum: 0
                      description: Failed attempts that were retried, since the manager pod started.
                    throttled:
                      type: integer
                      minimum: 0
                      description: Requests that the endpoint rejected with a rate limit, since the manager pod started.
                    batches:
                      description: At the Batch tier, the unfinished and the latest batches, at most 20.
                      type: array
                      items:
                        type: object
                        required:
                          - step
                          - model
                          - phase
                          - createTime
                          - requests
                          - succeeded
                          - failed
                        properties:
                          id:
                            description: The provider's id of the batch, once it is known.
                            type: string
                          step:
                            type: string
                            description: The step whose requests it holds.
                          model:
                            type: string
                            description: The Model's name.
                          phase:
                            type: string
                            enum:
                              - Creating
                              - Validating
                              - Running
                              - Canceling
                              - Collecting
                              - Deleting
                              - Done
                            description: The batch's phase. Done means that its results are stored and its files deleted at the provider.
                          createTime:
                            type: string
                            description: The time at which the batch was recorded.
                          requests:
                            type: integer
                            minimum: 0
                            description: The number of requests in the batch.
                          succeeded:
                            type: integer
                            minimum: 0
                            description: The requests that the provider reports as succeeded.
                          failed:
                            type: integer
                            minimum: 0
                            description: The requests that the provider reports as failed.
                    secondsLeft:
                      description: The estimated remaining time, at the recent rate.
                      type: integer
                      minimum: 0
                    manager:
                      description: The planning progress of a job with a task.
                      type: object
                      required:
                        - round
                        - phase
                        - calls
                      properties:
                        round:
                          type: integer
                          minimum: 0
                          description: The current planning round.
                        phase:
                          type: string
                          enum:
                            - Explore
                            - Report
                            - Trial
                            - Validate
                            - Approval
                            - Run
                          description: The current phase of the round.
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests to the manager model in this run.
                        usage:
                          description: The part of the run's usage that was spent on planning.
                          type: object
                          required:
                            - calls
                            - inputTokens
                            - outputTokens
                            - cost
                          properties:
                            calls:
                              type: integer
                              minimum: 0
                              description: Requests that the endpoint accepted, retries included.
                            inputTokens:
                              type: integer
                              minimum: 0
                              description: Input (prompt) tokens.
                            cachedInputTokens:
                              description: The input tokens that were read from the provider's prompt cache, if any.
                              type: integer
                              minimum: 0
                            outputTokens:
                              type: integer
                              minimum: 0
                              description: Output tokens, including reasoning tokens.
                            cost:
                              type: number
                              description: The cost of the tokens, for Models with pricing.
                        plan:
                          description: The id of the plan that runs or awaits approval.
                          type: string
                    stage:
                      description: The current stage of an optimization.
                      type: string
                    projected:
                      description: The estimated usage of the full run. Set after a sample or a trial, and before an optimization.
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                        savings:
                          description: The effect of each feature while the others are unchanged. The entries do not add up.
                          type: array
                          items:
                            type: object
                            required:
                              - feature
                              - applied
                              - tokens
                              - cost
                            properties:
                              feature:
                                type: string
                                enum:
                                  - Packing
                                  - PromptCaching
                                  - ServiceTier
                                  - CheaperPlan
                                description: What causes the saving.
                              applied:
                                type: boolean
                                description: Whether the estimate includes it. If not, it is possible in addition.
                              tokens:
                                type: integer
                                description: The tokens that it saves. Negative if it adds tokens.
                              cost:
                                type: number
                                description: The cost that it saves. Negative if it adds cost.
                optimization:
                  description: The result of the optimization.
                  type: object
                  required:
                    - outcome
                    - message
                    - original
                    - edits
                    - questions
                    - latenciesMs
                  properties:
                    outcome:
                      type: string
                      enum:
                        - Passed
                        - Inconclusive
                        - NoGain
                      description: Whether the best candidate ruled out the loss, was not significantly worse, and was measurably faster.
                    message:
                      type: string
                      description: A description of the outcome, with its statistical bound.
                    original:
                      type: object
                      required:
                        - nodes
                        - exit
                      description: "The graph that the search started from: the one in the spec, or a generated chain."
                      properties:
                        nodes:
                          type: array
                          description: The nodes before the exit.
                          items:
                            type: object
                            required:
                              - name
                              - agent
                            properties:
                              name:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The node's name, which other nodes list in `after`.
                              agent:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The agent that the node runs.
                              after:
                                description: The nodes whose outputs this node receives, in addition to the query.
                                maxItems: 32
                                type: array
                                items:
                                  type: string
                                  maxLength: 63
                                  pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              pinned:
                                description: Optimization keeps this node, and keeps its order relative to the other pinned nodes.
                                type: boolean
                        exit:
                          type: object
                          required:
                            - agent
                          description: The final node.
                          properties:
                            agent:
                              type: string
                              maxLength: 63
                              pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              description: The agent that generates the final output.
                            after:
                              description: "The nodes whose outputs the exit receives. Default: the nodes with no successor."
                              maxItems: 32
                              type: array
                              items:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                    candidate:
                      description: The best graph that was tested.
                      type: object
                      required:
                        - nodes
                        - exit
                      properties:
                        nodes:
                          type: array
                          description: The nodes before the exit.
                          items:
                            type: object
                            required:
                              - name
                              - agent
                            properties:
                              name:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The node's name, which other nodes list in `after`.
                              agent:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The agent that the node runs.
                              after:
                                description: The nodes whose outputs this node receives, in addition to the query.
                                maxItems: 32
                                type: array
                                items:
                                  type: string
                                  maxLength: 63
                                  pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              pinned:
                                description: Optimization keeps this node, and keeps its order relative to the other pinned nodes.
                                type: boolean
                        exit:
                          type: object
                          required:
                            - agent
                          description: The final node.
                          properties:
                            agent:
                              type: string
                              maxLength: 63
                              pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              description: The agent that generates the final output.
                            after:
                              description: "The nodes whose outputs the exit receives. Default: the nodes with no successor."
                              maxItems: 32
                              type: array
                              items:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                    edits:
                      type: array
                      description: The edits that transform the original into the candidate.
                      items:
                        type: string
                    questions:
                      type: integer
                      minimum: 0
                      description: The number of held-out questions in the final test.
                    lossBound:
                      description: The test rules out a score loss larger than this value.
                      type: number
                    before:
                      description: The measurements of the original.
                      type: object
                      required:
                        - score
                        - scoreLow
                        - scoreHigh
                        - p50Ms
                        - p95Ms
                        - tokens
                      properties:
                        score:
                          type: number
                          description: The mean score on the held-out questions.
                        scoreLow:
                          type: number
                          description: The lower bound of the score's 95% confidence interval.
                        scoreHigh:
                          type: number
                          description: The upper bound of the score's 95% confidence interval.
                        p50Ms:
                          type: integer
                          minimum: 0
                          description: The median query latency, in milliseconds.
                        p95Ms:
                          type: integer
                          minimum: 0
                          description: The 95th percentile of query latency, in milliseconds.
                        tokens:
                          type: integer
                          minimum: 0
                          description: The mean token count of a query.
                    after:
                      description: The measurements of the candidate.
                      type: object
                      required:
                        - score
                        - scoreLow
                        - scoreHigh
                        - p50Ms
                        - p95Ms
                        - tokens
                      properties:
                        score:
                          type: number
                          description: The mean score on the held-out questions.
                        scoreLow:
                          type: number
                          description: The lower bound of the score's 95% confidence interval.
                        scoreHigh:
                          type: number
                          description: The upper bound of the score's 95% confidence interval.
                        p50Ms:
                          type: integer
                          minimum: 0
                          description: The median query latency, in milliseconds.
                        p95Ms:
                          type: integer
                          minimum: 0
                          description: The 95th percentile of query latency, in milliseconds.
                        tokens:
                          type: integer
                          minimum: 0
                          description: The mean token count of a query.
                    latenciesMs:
                      type: object
                      description: Each agent's 95th percentile latency, in milliseconds.
                      additionalProperties:
                        type: integer
                        minimum: 0
                failure:
                  description: Why the optimization failed.
                  type: object
                  required:
                    - reason
                    - message
                  properties:
                    reason:
                      type: string
                      description: The cause, as a CamelCase identifier.
                    message:
                      type: string
                      description: What happened and what to do next.
