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
          description: A DAG of agent calls, served as an OpenAI-compatible endpoint and optimised for a shorter critical path.
          required:
            - spec
          properties:
            spec:
              description: What is wanted.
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
                  description: The Model of the agents that name none.
                agents:
                  minItems: 1
                  maxItems: 32
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  description: The roles that nodes can call.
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
                        description: Its role.
                      system:
                        type: string
                        minLength: 1
                        maxLength: 65536
                        description: Its system prompt, as plain text.
                      model:
                        description: "Its Model. Default: the graph's."
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                nodes:
                  default: []
                  description: The calls before the exit.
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
                        description: The name by which other nodes come after it.
                      agent:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The agent that it calls.
                      after:
                        description: The nodes whose answers it sees, besides the query.
                        maxItems: 32
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      pinned:
                        description: Optimisation keeps it, and keeps its order among the pinned nodes.
                        type: boolean
                exit:
                  type: object
                  required:
                    - agent
                  description: The call that gives the answer.
                  properties:
                    agent:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      description: The agent that gives the answer.
                    after:
                      description: "The nodes whose answers it sees. Default: those that nothing follows."
                      maxItems: 32
                      type: array
                      items:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                executors:
                  description: "The most calls of one query at once. Default: no limit."
                  type: integer
                  minimum: 1
                retries:
                  default: 2
                  description: Further attempts after a failed call.
                  type: integer
                  minimum: 0
                  maximum: 20
                timeout:
                  default: 10m
                  description: The longest that one call may take.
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
                      description: Serving pods. With 0 there is no endpoint.
                      type: integer
                      minimum: 0
                      maximum: 64
                    apiKeySecretRef:
                      description: "The key that clients send. Default: a generated one."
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
                      description: Ask clients for no key.
                      type: boolean
                    concurrency:
                      default: 64
                      description: Queries at once in each pod. As many again may wait; the rest get 429.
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
                      description: How to tell a good answer.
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
                          description: A Model that says whether the answer agrees with `expected`.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        template:
                          description: A SubtaskTemplate, such as a tool call, that sees the row and `response`.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        expected:
                          description: The right answer, a Liquid template over the row's columns.
                          type: string
                          minLength: 1
                          maxLength: 16384
                        pass:
                          description: "With `template`: a Liquid condition over the row and `output`, its answer."
                          type: string
                          minLength: 1
                          maxLength: 16384
                    budget:
                      type: object
                      description: The most that one optimisation may spend. It sizes the search.
                      properties:
                        tokens:
                          description: Prompt and answer tokens.
                          type: integer
                          minimum: 0
                        cost:
                          description: Money, in the currency of the Models' prices.
                          type: number
                          minimum: 0
                    generate:
                      default: false
                      description: Write the workflow from the agents, if there are no nodes.
                      type: boolean
                    maxQualityDrop:
                      default: 0.02
                      description: The loss of score that the final test must rule out. A significantly worse graph never passes.
                      type: number
                      minimum: 0.001
                      maximum: 0.5
                    promotion:
                      default: Automatic
                      description: When a graph that passed starts to serve. Never pins the original.
                      type: string
                      enum:
                        - Automatic
                        - Approval
                        - Never
                    runId:
                      description: Change it to optimise again. Answers already bought are reused.
                      type: string
                      maxLength: 63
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
                url:
                  description: The base URL for an OpenAI client.
                  type: string
                keySecret:
                  description: The Secret with the key that clients send.
                  type: string
                serving:
                  description: Which graph answers queries.
                  type: string
                  enum:
                    - Original
                    - Optimized
                run:
                  description: The id of the current optimisation.
                  type: string
                inputsHash:
                  description: A hash of the questions, templates and models that it pinned.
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
                  description: How far the run is.
                  properties:
                    expanded:
                      type: integer
                      minimum: 0
                      description: "Subtasks known so far: succeeded + failed + pending."
                    succeeded:
                      type: integer
                      minimum: 0
                      description: Subtasks with a committed answer.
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
                      description: Succeeded subtasks that cost nothing.
                    skipped:
                      type: integer
                      minimum: 0
                      description: Failed input rows that were left out.
                    total:
                      type: integer
                      minimum: 0
                      description: The subtasks expected in all. It can change as steps finish.
                    steps:
                      type: array
                      description: The same counts by step.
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
                            description: Subtasks with a committed answer.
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
                            description: Succeeded subtasks that cost nothing.
                          skipped:
                            type: integer
                            minimum: 0
                            description: Failed input rows that were left out.
                          total:
                            type: integer
                            minimum: 0
                            description: The subtasks expected in all. It can change as steps finish.
                          name:
                            type: string
                            description: The step.
                    usage:
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      description: What the run has spent.
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Prompt tokens.
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Answer tokens, reasoning included.
                        cost:
                          type: number
                          description: Their price, for the Models that state one.
                    unconfirmed:
                      type: object
                      required:
                        - tokens
                        - cost
                      description: The most that calls with no usage report may have cost. It counts against the budget.
                      properties:
                        tokens:
                          type: integer
                          minimum: 0
                          description: Tokens.
                        cost:
                          type: number
                          description: Their price.
                    retries:
                      type: integer
                      minimum: 0
                      description: Attempts that failed and were made again.
                    throttled:
                      type: integer
                      minimum: 0
                      description: Requests that the endpoint refused with a rate limit.
                    secondsLeft:
                      description: The time left at the recent rate.
                      type: integer
                      minimum: 0
                    manager:
                      description: How far the planning is, for a job with a task.
                      type: object
                      required:
                        - round
                        - phase
                        - calls
                      properties:
                        round:
                          type: integer
                          minimum: 0
                          description: The planning round.
                        phase:
                          type: string
                          enum:
                            - Explore
                            - Report
                            - Trial
                            - Validate
                            - Approval
                            - Run
                          description: Where the round is.
                        calls:
                          type: integer
                          minimum: 0
                          description: Questions put to the manager's model in this run.
                        plan:
                          description: The id of the plan that runs or awaits approval.
                          type: string
                    stage:
                      description: What an optimisation is doing.
                      type: string
                    projected:
                      description: "After a sample or a trial, or before an optimisation: what the whole run would spend."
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
                          description: Prompt tokens.
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Answer tokens, reasoning included.
                        cost:
                          type: number
                          description: Their price, for the Models that state one.
                optimization:
                  description: What it found.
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
                      description: The outcome in words, with its bound.
                    original:
                      type: object
                      required:
                        - nodes
                        - exit
                      description: "The graph that the search started from: the written one, or a generated chain."
                      properties:
                        nodes:
                          type: array
                          description: The calls.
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
                                description: The name by which other nodes come after it.
                              agent:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The agent that it calls.
                              after:
                                description: The nodes whose answers it sees, besides the query.
                                maxItems: 32
                                type: array
                                items:
                                  type: string
                                  maxLength: 63
                                  pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              pinned:
                                description: Optimisation keeps it, and keeps its order among the pinned nodes.
                                type: boolean
                        exit:
                          type: object
                          required:
                            - agent
                          description: The last call.
                          properties:
                            agent:
                              type: string
                              maxLength: 63
                              pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              description: The agent that gives the answer.
                            after:
                              description: "The nodes whose answers it sees. Default: those that nothing follows."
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
                          description: The calls.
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
                                description: The name by which other nodes come after it.
                              agent:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                                description: The agent that it calls.
                              after:
                                description: The nodes whose answers it sees, besides the query.
                                maxItems: 32
                                type: array
                                items:
                                  type: string
                                  maxLength: 63
                                  pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              pinned:
                                description: Optimisation keeps it, and keeps its order among the pinned nodes.
                                type: boolean
                        exit:
                          type: object
                          required:
                            - agent
                          description: The last call.
                          properties:
                            agent:
                              type: string
                              maxLength: 63
                              pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                              description: The agent that gives the answer.
                            after:
                              description: "The nodes whose answers it sees. Default: those that nothing follows."
                              maxItems: 32
                              type: array
                              items:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                    edits:
                      type: array
                      description: What turns the original into the candidate.
                      items:
                        type: string
                    questions:
                      type: integer
                      minimum: 0
                      description: Held-out questions in the final test.
                    lossBound:
                      description: The test rules out a loss of score larger than this.
                      type: number
                    before:
                      description: The original.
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
                          description: The lower end of its 95% interval.
                        scoreHigh:
                          type: number
                          description: The upper end.
                        p50Ms:
                          type: integer
                          minimum: 0
                          description: The median time of a query.
                        p95Ms:
                          type: integer
                          minimum: 0
                          description: Its 95th percentile.
                        tokens:
                          type: integer
                          minimum: 0
                          description: The mean tokens of a query.
                    after:
                      description: The candidate.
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
                          description: The lower end of its 95% interval.
                        scoreHigh:
                          type: number
                          description: The upper end.
                        p50Ms:
                          type: integer
                          minimum: 0
                          description: The median time of a query.
                        p95Ms:
                          type: integer
                          minimum: 0
                          description: Its 95th percentile.
                        tokens:
                          type: integer
                          minimum: 0
                          description: The mean tokens of a query.
                    latenciesMs:
                      type: object
                      description: Each agent's P95 time.
                      additionalProperties:
                        type: integer
                        minimum: 0
                failure:
                  description: Why it found nothing.
                  type: object
                  required:
                    - reason
                    - message
                  properties:
                    reason:
                      type: string
                      description: The cause, as one word.
                    message:
                      type: string
                      description: What to do.
