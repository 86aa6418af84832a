// The checks of a template step against its input's columns. They run before any request.
import { checkColumnReferences } from '../../agents/liquid/prompt.ts';
import { ValidationError } from '../../api/errors.ts';
import { isBinary } from '../../tables/cells.ts';
import { quoteIdentifier } from '../../tables/sql.ts';
import type { StepSetup } from './step-subtasks.ts';

export function createStepError({ step }: StepSetup, message: string): ValidationError {
  return new ValidationError('InvalidSteps', `Step "${step.name}": ${message}`);
}

export function checkNames(
  setup: StepSetup,
  usedNames: string[],
  availableNames: string[],
  scopeDescription: string,
): void {
  const unknown = usedNames.find((name) => !availableNames.includes(name));
  if (unknown === undefined) return;
  const list = availableNames.slice(0, 40).join(', ');
  const scope = list ? `only ${list}` : 'no columns. Check that its input is not empty';
  throw createStepError(
    setup,
    `${setup.template.sourceLocation} reads "${unknown}", but ${scopeDescription} ${scope}.`,
  );
}

/** Rejects a step whose template reads a variable that is not in `names`. */
export function checkScope(setup: StepSetup, names: string[]): void {
  checkNoBinaryInPrompts(setup);
  const { template, step, input } = setup;
  const conditions = template.validator.assertions.map(({ condition }) => condition);
  const rowColumns = step.groupBy ? input.columns.map(({ name }) => name) : [];
  checkColumnReferences({ prompts: template.prompts, conditions }, names, rowColumns);
  checkNames(setup, template.listVariableNames(), names, 'it sees');
  const attached = input.columns.find(
    ({ name, type }) => type !== 'JSON' && template.template.attachments?.includes(name),
  );
  if (attached) {
    throw createStepError(
      setup,
      `${template.sourceLocation} attaches "${attached.name}", which is ${attached.type} and holds no images. Load them with format.images: true.`,
    );
  }
}

/** Rejects a step whose prompts read a binary column, because the model would be sent base64 as if it were text. */
function checkNoBinaryInPrompts(setup: StepSetup): void {
  const { template, input } = setup;
  const usedNames = template.prompts.flatMap((prompt) => [...prompt.variableNames, ...prompt.listRowFields()]);
  const column = input.columns.find((candidate) => isBinary(candidate) && usedNames.includes(candidate.name));
  if (!column) return;
  throw createStepError(
    setup,
    `${template.sourceLocation} reads "${column.name}", which is binary. If it holds UTF-8 text, give it ` +
      `"type: string" in the DataTable's columns. To send base64, select base64(${quoteIdentifier(column.name)}) in a SQL step.`,
  );
}
