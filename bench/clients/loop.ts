// A hand-written loop that stores nothing, and takes a tree level by level. Usage: loop.ts CLIENT WORK
import { buildRequest } from '../harness/workload.ts';
import { buildGroupPrompt, clients, extractOutput, readWork } from './work.ts';

const [client, path] = process.argv.slice(2) as [keyof typeof clients, string];
const work = await readWork(path);
const call = await clients[client](work);

async function requestAll(texts: string[]): Promise<string[]> {
  const answers = texts.map(() => '');
  const queue = texts.entries();
  await Promise.all(
    Array.from({ length: work.concurrency }, async () => {
      for (const [at, text] of queue) answers[at] = extractOutput(await call(buildRequest(text)));
    }),
  );
  return answers;
}

let answers = await requestAll(work.texts);
for (const level of work.levels) {
  answers = await requestAll(
    level.map(({ name, children }) =>
      buildGroupPrompt(
        name,
        children.map((at) => answers[at]!),
      ),
    ),
  );
}
