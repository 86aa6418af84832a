import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { beforeAll, expect, test } from '@jest/globals';
import { createResource, install, OPERATOR_NAMESPACE, runCommand, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

test.concurrent(
  'doctor passes the install, the policies and a good Model, names a bad one, and leaves nothing',
  withTestNamespace({ model: 'sim' }, async (t) => {
    await t.apply(t.createModel(), createResource('Model', 'wrong', { baseURL: t.sim.url, model: 'other' }));
    const doctor = spawn(process.execPath, ['dist/apwa.js', 'doctor', '-n', t.namespace]);
    const lines = (await doctor.stdout.toArray()).join('');
    expect(lines).toMatch(/ok +Install[^]*ok +Operator/);
    for (const line of [/ok +Network policies/, /ok +Model small/, /FAIL +Model wrong: ModelNotFound/])
      expect(lines).toMatch(line);
    expect(await t.kubectl('get', 'agentjobs,subtasktemplates', '-o', 'name')).toBe('');
  }),
);

test.concurrent(
  "a failed row's reason is two commands or one page away, a retry requests that row alone, and metrics count it",
  withTestNamespace({ rules: [{ contains: '<2>', action: 'refuse', times: 1 }] }, async (t) => {
    await t.apply(t.createModel(), createTicketTable(5), createTemplate(), createJob());
    await t.waitForCondition('AgentJob', 'redact', 'Failed');
    expect(await t.kubectl('get', 'agentjobs')).toContain('SubtasksFailed');
    expect(JSON.parse(await t.apwa('job', 'errors', 'redact'))).toMatchObject({
      id: '0002',
      _error: { reason: 'Refused' },
    });

    const dashboard = spawn(process.execPath, ['dist/apwa.js', 'dashboard', '-n', t.namespace, '--port', '0']);
    try {
      const [url] = /http\S+/.exec(await once(dashboard.stdout, 'data'));
      expect(await (await fetch(url.replace('/?', '/jobs/redact/failures/clean/Refused/0?'))).text()).toContain(
        'user: Ticket &#60;2&#62;',
      );
    } finally {
      dashboard.kill();
    }

    await t.apwa('job', 'retry', 'redact');
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(t.sim.stats().requests).toBe(6);
    const metrics = await runCommand('kubectl', [
      'get',
      '--raw',
      `/api/v1/namespaces/${OPERATOR_NAMESPACE}/services/apwa:metrics/proxy/metrics`,
    ]);
    expect(metrics).toMatch(/^apwa_model_call_duration_seconds_bucket\{.*le="\+Inf".*\} [1-9]/m);
    expect(metrics).toMatch(/^apwa_objects\{kind="AgentJob",state="Ready"\} [1-9]/m);
    expect(metrics).not.toContain('redact');
  }),
);
