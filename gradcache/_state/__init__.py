"""What a step changes, and the copies that let it be rewound and rolled back."""
