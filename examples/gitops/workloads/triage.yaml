apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: {name: requests}
spec:
  source:
    inline:
      - {id: "001", text: I was charged twice in March.}
      - {id: "002", text: The app closes when I open settings.}
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: triage}
spec:
  model: small
  prompt: "Which team should answer this? {{ text }}"
  output:
    schema: {type: object, required: [team], properties: {team: {enum: [billing, engineering, sales]}}}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: triage}
spec:
  steps:
    - {name: route, template: triage, forEach: requests}
  outputs:
    - {name: routed-requests, contract: {rowsMatch: requests}}
  # A merged change to the table or the template runs the job again, and sends only the requests that are not cached.
  rerunOnChange: true
  budget: {tokens: 100000}
