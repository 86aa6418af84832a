import { beforeAll, expect, test } from '@jest/globals';
import { startSim } from '../hack/sim/server.ts';
import { createResource, HOST, install, parseJsonLines, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

const ROW_COUNT = 1200;

test.concurrent(
  'two workers share one prompt cache write, move to the fallback Model in an outage, and return',
  withTestNamespace({ latency: 100, promptCache: 'breakpoints' }, async (t) => {
    const secondSim = await startSim({ host: HOST, latency: 100, apiKey: 'second-key' });
    try {
      const template = createTemplate({
        system: 'Rule. '.repeat(1000),
        fallbackModels: ['second'],
        parameters: { max_tokens: 64 },
        examples: [{ input: { text: 'Hello.' }, output: { redacted: 'Hello.' } }],
      });
      await t.apply(
        createSecret('second', { key: 'second-key' }),
        t.createModel({ protocol: 'AnthropicMessages', limits: { concurrency: 16 } }),
        createResource('Model', 'second', {
          baseURL: secondSim.url,
          model: 'sim',
          apiKeySecretRef: { name: 'second', key: 'key' },
          limits: { concurrency: 4 },
        }),
        createTicketTable(ROW_COUNT),
        template,
        createJob({ workers: 2, outputs: [{ name: 'clean-tickets', from: 'clean' }] }),
      );
      await waitUntil('responses from the first Model', () => t.sim.stats().billedRequests > 100);
      t.sim.configure({ quotaExhausted: true });
      await waitUntil('responses from the second Model', () => secondSim.stats().billedRequests > 80);
      t.sim.configure({ quotaExhausted: false });

      const { progress } = (await t.waitForCondition('AgentJob', 'redact', 'Complete')).status;
      const [first, second] = [t.sim.stats(), secondSim.stats()];
      // Anthropic reports an exhausted quota with HTTP 400, so rows fail one by one until the Model counts as unavailable.
      const reason = expect.stringMatching(/^(BadRequest|ModelUnavailable)$/);
      expect(progress.steps[0].models).toMatchObject([
        { name: 'small', succeeded: first.billedRequests, lastFailure: { reason } },
        { name: 'second', succeeded: second.billedRequests },
      ]);
      expect(first.billedRequests).toBeGreaterThan(ROW_COUNT / 2);
      expect(first.cacheWriteTokens).toBeLessThan(2000);
      expect(progress.usage.cachedInputTokens).toBe(first.cachedTokens);
      expect(first.cachedTokens).toBeGreaterThan(0.95 * 1500 * first.billedRequests);
      const rows = parseJsonLines(await t.apwa('job', 'results', 'redact'));
      expect(rows).toHaveLength(ROW_COUNT);
      expect(rows.filter(({ clean_model }) => clean_model === 'second')).toHaveLength(second.billedRequests);
      const conditions = t.history.flatMap(({ kind, status }) => (kind === 'AgentJob' && status?.conditions) || []);
      expect(conditions.filter(({ reason }) => reason === 'QuotaExhausted')).toEqual([]);
    } finally {
      await secondSim.close();
    }
  }),
);
