import { mkdtempDisposable } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { apwa, runCommand } from '../../e2e/harness.ts';
import { writeRows } from './workload.ts';

/** A namespace of the test cluster for one measurement. Being new, it has no responses to reuse. */
export class BenchNamespace implements AsyncDisposable {
  readonly name = `bench-${Date.now()}`;

  static async create(): Promise<BenchNamespace> {
    const namespace = new BenchNamespace();
    await namespace.kubectl(['create', 'namespace', namespace.name]);
    return namespace;
  }

  kubectl(args: string[], input?: string): Promise<string> {
    return runCommand('kubectl', ['--namespace', this.name, ...args], input);
  }

  apwa(...args: string[]): Promise<string> {
    return apwa(...args, '--namespace', this.name);
  }

  async pushTickets(rows: number): Promise<void> {
    await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
    await writeRows(join(directory.path, 'tickets.jsonl'), rows);
    await this.apwa('table', 'push', 'tickets', join(directory.path, 'tickets.jsonl'));
  }

  async applyToComplete(yaml: string, ...objects: string[]): Promise<{ seconds: number }> {
    const start = performance.now();
    await this.kubectl(['apply', '-f', '-'], yaml);
    await this.kubectl(['wait', ...objects, '--for=condition=Complete', '--timeout=30m']);
    return { seconds: (performance.now() - start) / 1000 };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.kubectl(['delete', 'namespace', this.name, '--wait=false']);
  }
}
