// A two-step job and the faults that it must survive at the Batch tier, for the soak and the cluster test.

const createResource = (kind: string, name: string, spec: object): object => ({
  apiVersion: 'apwa.dev/v1alpha1',
  kind,
  metadata: { name },
  spec,
});

export const PRICES = { input: 2, output: 10 };

/** The first create call never returns, so that a test can kill the process between the call and its reply. */
export const BATCH_FAULTS = [
  { kind: 'hungCreateReply' },
  { kind: 'expire' },
  { kind: 'tokenLimitExceeded' },
  { kind: 'missingLines', fraction: 0.01 },
  { kind: 'errorLines', fraction: 0.01 },
  { kind: 'failedDownload' },
  { kind: 'truncatedDownload' },
] as const;

/** It reads the table "tickets", and publishes "topics". */
export function createTwoStepJob(model: object, job: object): object[] {
  const createTemplate = (field: string, prompt: string): object =>
    createResource('SubtaskTemplate', field, {
      model: 'small',
      prompt,
      retries: 5,
      output: { schema: { type: 'object', required: [field], properties: { [field]: { type: 'string' } } } },
    });
  return [
    createResource('Model', 'small', { model: 'sim', pricing: PRICES, parameters: { max_tokens: 200 }, ...model }),
    createTemplate('summary', 'Summarize {{ text }}'),
    createTemplate('topic', 'Classify {{ summary }}'),
    createResource('AgentJob', 'classify', {
      steps: [
        { name: 'summaries', template: 'summary', forEach: 'tickets' },
        { name: 'classified', template: 'topic', forEach: 'summaries' },
      ],
      outputs: [{ name: 'topics', contract: { rowsMatch: 'tickets' } }],
      ...job,
    }),
  ];
}
