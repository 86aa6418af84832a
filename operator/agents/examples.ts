import { ApwaError, ValidationError } from '../api/errors.ts';
import type { Example } from '../api/v1alpha1/template.ts';
import type { Row } from '../common/json.ts';
import type { Message } from '../llm/messages.ts';
import type { Prompt } from './liquid/prompt.ts';
import type { OutputValidator } from './output-validator.ts';

/** Renders `examples` as pairs of a user and an assistant message. Throws a ValidationError for an invalid example. */
export function renderExamples(
  examples: Example[],
  prompt: Prompt,
  validator: OutputValidator,
  sourceLocation: string,
): Message[] {
  return examples.flatMap((example, index) => {
    try {
      return renderExample(example, prompt, validator);
    } catch (error) {
      if (!(error instanceof ApwaError)) throw error;
      throw new ValidationError('InvalidTemplate', `${sourceLocation} examples[${index}]: ${error.message}`);
    }
  });
}

function renderExample({ input, output }: Example, prompt: Prompt, validator: OutputValidator): Message[] {
  const createError = (message: string): Error => new ValidationError('InvalidTemplate', message);
  const variableNames = [
    ...prompt.variableNames,
    ...validator.assertions.flatMap(({ condition }) => condition.variableNames.filter((name) => name !== 'output')),
  ];
  const missingName = variableNames.find((name) => !Object.hasOwn(input, name));
  if (missingName !== undefined)
    throw createError(`input has no "${missingName}", which the prompt or an assertion reads.`);
  if (validator.schema && typeof output === 'string')
    throw createError('output must be an object, because the template has output.schema.');
  if (!validator.schema && typeof output !== 'string')
    throw createError('output must be a string, because the template has no output.schema.');
  const outputText = typeof output === 'string' ? output : JSON.stringify(output ?? null);
  const failure = validator.validate(outputText, input as Row);
  if (failure) throw createError(`output is not valid. ${failure.message}`);
  return [
    { role: 'user', content: prompt.render(input as Row) },
    { role: 'assistant', content: outputText },
  ];
}
