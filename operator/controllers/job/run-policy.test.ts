import { expect, test } from '@jest/globals';
import { agentJobSpec } from '../../api/v1alpha1/job.ts';
import { computeInputsHash, computeWorkHash } from '../../engine/snapshot.ts';
import { needsNewRun } from './run-policy.ts';

const spec = agentJobSpec.parse({ steps: [{ name: 'a', template: 't' }] });
const buildInputs = (fields) => ({ tables: {}, templates: {}, models: { m: { model: 'one', ...fields } } });
const inputs = buildInputs({});
const status = { run: '1', workHash: computeWorkHash(spec), inputsHash: computeInputsHash(inputs) };
const editedInputs = buildInputs({ model: 'two' });
const newKeyInputs = buildInputs({ apiKeySecretRef: { name: 'new' } });
const buildStall = (reason) => ({ reason, models: inputs.models });
const buildEndedStatus = (as) => ({ ...status, ended: { as } });

test.each([
  ['nothing changed', {}, false],
  ['a new runId', { spec: { ...spec, runId: 'x' } }, true],
  ['a new budget and more workers', { spec: { ...spec, budget: { tokens: 1 }, workers: 3 } }, false],
  ['an edited input', { inputs: editedInputs }, false],
  ['a deleted input', { inputs: undefined }, false],
  ['an edited input with rerunOnChange', { inputs: editedInputs, spec: { ...spec, rerunOnChange: true } }, true],
  ['an edited input before the manager is up', { inputs: editedInputs, hasStarted: false }, true],
  [
    'an edited input after an invalid run',
    { inputs: editedInputs, status: buildEndedStatus('Invalid'), hasStarted: false },
    true,
  ],
  ['an edited input after failed rows', { inputs: editedInputs, status: buildEndedStatus('Failed') }, false],
  ['a new API key after Unauthorized', { inputs: newKeyInputs, stall: buildStall('Unauthorized') }, true],
  ['a new API key after BudgetExhausted', { inputs: newKeyInputs, stall: buildStall('BudgetExhausted') }, false],
  [
    'new limits after Unauthorized',
    { inputs: buildInputs({ limits: { concurrency: 1 } }), stall: buildStall('Unauthorized') },
    false,
  ],
])('%s', (_name, overrides, expected) => {
  expect(needsNewRun({ spec, status, inputs, hasStarted: true, ...overrides })).toBe(expected);
});
