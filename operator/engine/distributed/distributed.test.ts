import { connect } from 'node:net';
import { setImmediate as tick } from 'node:timers/promises';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { getServedWorkflow } from '../../agents/workflow/workflow.ts';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, waitUntil } from '../../testing/local-fixture.ts';
import { CertificateAuthority, createRootCredentials } from '../../server/certificate-authority.ts';
import { startPooledRun, startServer } from '../../testing/pooled-run.ts';
import { SandboxPool } from './sandbox-pool.ts';

test('workers share one limit, an invalid token is rejected, and a worker that leaves repeats no request', async () => {
  const fixture = await createLocalFixture({ latency: 20 });
  const { startWorker, result } = await startPooledRun(fixture);
  expect(await startWorker({ token: 'other' })).toBe('lost');
  expect(fixture.sim.stats().requests).toBe(0);
  const leaving = new AbortController();
  const workers = [startWorker({ signal: leaving.signal }), startWorker(), startWorker()];
  await waitUntil(() => fixture.sim.stats().requests > 50);
  leaving.abort();
  expect((await result).progress).toMatchObject({ succeeded: 300, usage: { calls: 300 }, unconfirmed: { tokens: 0 } });
  expect(await Promise.all(workers)).toEqual(['lost', 'done', 'done']);
  expect(fixture.sim.stats()).toMatchObject({ requests: 300, peakInFlight: 10 });
});

test("a worker connects only to a manager with its pod's name and the operator's root", async () => {
  const fixture = await createLocalFixture();
  const { startWorker, result } = await startPooledRun(fixture, { data: { rows: createNumberedRows(1) } });
  const { rootCertificate } = new CertificateAuthority(await createRootCredentials());
  expect(await startWorker({ servername: 'other.apwa' })).toBe('lost');
  expect(await startWorker({ ca: rootCertificate })).toBe('lost');
  expect(fixture.sim.stats().requests).toBe(0);
  expect(await startWorker()).toBe('done');
  expect((await result).progress.succeeded).toBe(1);
});

test('the leases of a worker that disconnects go to the next, and its requests count as their worst case', async () => {
  const fixture = await createLocalFixture({ rules: [{ contains: '', action: 'hold' }] });
  const { startWorker, result, port } = await startPooledRun(fixture);
  const sockets = [];
  const relay = await startServer((socket) =>
    sockets.push(
      socket,
      socket.pipe(connect(port, '127.0.0.1')).on('data', (chunk) => socket.write(chunk)),
    ),
  );
  const first = startWorker({ managerPort: relay.port });
  await waitUntil(() => fixture.sim.stats().inFlight === 10);
  for (const socket of sockets) socket.destroy();
  relay.server.close();
  expect(await first).toBe('lost');
  fixture.sim.configure({ rules: null });
  expect(await startWorker()).toBe('done');
  const { progress } = await result;
  expect(progress).toMatchObject({ succeeded: 300, failed: 0 });
  expect(progress.unconfirmed.tokens).toBeGreaterThan(10 * 4096);
  expect(fixture.sim.stats().repeats).toBe(10);
});

test('a run is quiescent when only probes of a stalled endpoint are in flight', async () => {
  const hold = { contains: '', action: 'hold' };
  const fixture = await createLocalFixture({ apiKey: 'another', rules: [hold] });
  const { run, startWorker, result, executor } = await startPooledRun(fixture);
  void startWorker();
  // Requests that started before the stall are not probes, so they must be rejected before the key is accepted.
  await waitUntil(() => run.getState().stall && run.isQuiescent());
  fixture.sim.configure({ apiKey: null });
  await waitUntil(() => fixture.sim.stats().inFlight > 0);
  expect(run.isQuiescent()).toBe(true);

  fixture.sim.configure({ rules: [{ ...hold, contains: '<100>' }] });
  await waitUntil(() => run.getState().progress.succeeded === 299);
  expect([run.isQuiescent(), executor.hasUncommittedTurns()]).toEqual([false, false]);
  fixture.sim.configure({ rules: null });
  await result;
});

test('a workflow subtask has uncommitted turns only after its first response', async () => {
  const fixture = await createLocalFixture({ rules: [{ contains: '', action: 'hold' }] });
  const agents = [{ name: 'agent', system: 'Answer.' }];
  const graph = { model: 'm', agents, nodes: [{ name: 'first', agent: 'agent' }], exit: { agent: 'agent' } };
  const { run, startWorker, result, executor, controls } = await startPooledRun(fixture, {
    data: { rows: createNumberedRows(1) },
    workflows: { two: getServedWorkflow(KINDS.WorkflowGraph.spec.parse(graph)) },
    templates: { echo: { workflowGraph: 'two', prompt: '{{ text }}' } },
  });
  void startWorker();
  await waitUntil(() => fixture.sim.stats().inFlight === 1);
  expect(executor.hasUncommittedTurns()).toBe(false);
  run.setControls({ ...controls, suspend: true });
  fixture.sim.configure({ rules: null });
  await waitUntil(() => run.isQuiescent());
  expect([fixture.sim.stats().requests, executor.hasUncommittedTurns()]).toEqual([1, true]);
  run.setControls(controls);
  expect((await result).progress.usage.calls).toBe(2);
});

test('a row that kills its worker fails alone, after a bounded number of requests', async () => {
  const sockets = [];
  const respond = ({ messages }) => {
    if (messages.at(-1).content !== 'row <7>') return undefined;
    for (const socket of sockets.splice(0)) socket.destroy();
    return new Promise(() => {});
  };
  const fixture = await createLocalFixture({ respond, latency: 5 });
  const { startWorker, result, port } = await startPooledRun(fixture, {
    data: { rows: createNumberedRows(70) },
    model: {},
    tolerateFailures: 1,
  });
  const relay = await startServer((socket) => {
    const upstream = connect(port, '127.0.0.1');
    sockets.push(socket, upstream);
    for (const end of [socket, upstream]) end.on('error', () => {});
    socket.pipe(upstream).pipe(socket);
  });
  let lossCount = 0;
  while ((await startWorker({ managerPort: relay.port })) === 'lost') lossCount++;
  relay.server.close();
  const { progress, steps } = await result;
  expect(progress).toMatchObject({ succeeded: 69, failed: 1 });
  expect(await fixture.read(steps.map.errors)).toMatchObject([{ id: '7', _error: { reason: 'WorkerLost' } }]);
  expect(lossCount).toBeLessThanOrEqual(4);
  expect(fixture.sim.stats().requests).toBeLessThanOrEqual(3 * 70 + 8);
});

describe('SandboxPool', () => {
  /** A pool whose sandboxes start at once, up to `quota`. */
  function createPool(limit, { quota = Infinity, expected = [] } = {}) {
    const observed = { peakCount: 0, desired: {}, stopped: false };
    let started = [];
    const pool = new SandboxPool(async (desired) => {
      await tick();
      if (observed.stopped) throw new Error('stopped');
      const ids = Object.keys((observed.desired = desired));
      observed.peakCount = Math.max(observed.peakCount, ids.length);
      // Sorting by Capability fills the quota with sandboxes that complete no claim.
      const sortedIds = ids.toSorted((a, b) => desired[a].localeCompare(desired[b]));
      started = [...new Set([...started.filter((id) => desired[id]), ...sortedIds])].slice(0, quota);
      const sandboxes = Object.fromEntries(started.map((id) => [id, { address: id }]));
      return { limit, quotaExceeded: started.length < ids.length, sandboxes };
    }, expected);
    pool.run().catch(() => {});
    return { pool, observed };
  }

  async function claimAndRelease(pool, requests) {
    const useClaim = async (capabilities) => {
      const claim = await pool.claim(capabilities);
      expect(claim.sandboxes.map(({ capability }) => capability)).toEqual(capabilities);
      await tick();
      claim.release();
      return claim.sandboxes.map(({ id }) => id);
    };
    return (await Promise.all(requests.map(useClaim))).flat();
  }

  test('every claim is served within the limit, and no sandbox twice', async () => {
    const requests = fc.array(fc.subarray(['a', 'b', 'c'], { minLength: 1 }), { maxLength: 12 });
    const property = fc.property(requests, fc.integer({ min: 1, max: 6 }), async (claims, limit) => {
      const { pool, observed } = createPool(limit);
      const ids = await claimAndRelease(pool, claims);
      observed.stopped = true;
      expect(new Set(ids).size).toBe(claims.flat().length);
      expect(observed.peakCount).toBeLessThanOrEqual(Math.max(limit, ...claims.map(({ length }) => length)));
    });
    await fc.assert(property, { seed: 1, numRuns: 40 });
  });

  test("a quota that fits only one subtask's sandboxes does not deadlock", async () => {
    const { pool, observed } = createPool(8, { quota: 2 });
    expect(await claimAndRelease(pool, Array(4).fill(['a', 'b']))).toHaveLength(8);
    observed.stopped = true;
  });

  test('spare sandboxes start before the first claim', async () => {
    const { pool, observed } = createPool(8, { expected: ['a'] });
    while (!Object.keys(observed.desired).length) await tick();
    const spareIds = Object.keys(observed.desired);
    expect(spareIds).toContain((await claimAndRelease(pool, [['a']]))[0]);
    observed.stopped = true;
  });
});
