# Romeo and Juliet (Project Gutenberg 1513), summarized by passage, scene, act and play.
# Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f romeo.yaml --table romeo-file=1513-0.txt --out results
# In a cluster, the claim must opt in: kubectl label pvc books apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: romeo-file }
spec:
  source: { volume: { claimName: books, path: romeo/1513-0.txt } }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: romeo-passage }
spec:
  model: small
  prompt: |
    Summarize this passage of a play in one or two sentences:

    {{ text }}
  output: { schema: { type: object, required: [summary], properties: { summary: { type: string } } } }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: romeo-section }
spec:
  model: small
  prompt: |
    These summarize consecutive passages of a play. Combine them into one paragraph:
    {% for row in rows %}- {{ row.summary }}
    {% endfor %}
  output: { schema: { type: object, required: [summary], properties: { summary: { type: string } } } }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: summarize-romeo }
spec:
  steps:
    - name: chunks
      forEach: romeo-file
      split:
        column: text
        headings:
          # The prologue belongs to the first act, and the license to none.
          - { name: act, pattern: '^ACT ([IV]+)$|^THE PROLOGUE$|^End of.*Project Gutenberg|^\*\*\* END OF' }
          - { name: scene, pattern: '^SCENE ([IVX]+)\.|^ *Enter Chorus' }
        maxTokens: 500
    # The table of contents is in no scene. The Chorus is counted with the first scene of its act.
    - name: passages
      sql: |
        SELECT replace(act, 'THE PROLOGUE', 'I') AS act, if(scene LIKE '%Chorus', 'I', scene) AS scene, text
        FROM chunks WHERE scene IS NOT NULL
    - { name: notes, template: romeo-passage, forEach: passages }
    - { name: scenes, template: romeo-section, forEach: notes, groupBy: [act, scene] }
    - { name: acts, template: romeo-section, forEach: scenes, groupBy: [act] }
    - { name: play, template: romeo-section, forEach: acts, groupBy: [] }
  outputs:
    - { name: romeo-scenes, from: scenes, contract: { rows: 24 } }
    - { name: romeo-acts, from: acts, contract: { rows: 5 } }
    - { name: romeo-summary, from: play, contract: { rows: 1 } }
  budget: { tokens: 1000000 }
